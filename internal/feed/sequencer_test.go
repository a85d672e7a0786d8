package feed

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// world is commits in revision order, with many ties, and the heads at each time.
type world struct {
	commits []*table.Commit
	headsAt []table.Lanes
}

func newWorld(random *rand.Rand, ticks, lanes int) world {
	w := world{headsAt: make([]table.Lanes, 1, ticks+1)}
	for tick := 1; tick <= ticks; tick++ {
		heads, at := w.headsAt[tick-1], revision.Timestamp(tick)
		for lane := range lanes {
			if random.IntN(2) == 0 {
				heads[lane] = table.Head{Sequence: heads[lane].Sequence + 1, Revision: revision.New(at, lane, 0)}
				w.commits = append(w.commits, &table.Commit{Lane: lane, Sequence: heads[lane].Sequence, At: at})
			}
		}
		w.headsAt = append(w.headsAt, heads)
	}
	return w
}

func TestReleasesExactlyWhatIsProvedComplete(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		w := newWorld(random, 15, 1+random.IntN(4))
		s := newSequencer(table.Lanes{})
		arrived, reads := map[*table.Commit]bool{}, []int{0}
		var released []*table.Commit
		for len(released) < len(w.commits) {
			if random.IntN(4) == 0 {
				at := min(reads[len(reads)-1]+random.IntN(3), len(w.headsAt)-1)
				reads = append(reads, at)
				require.NoError(t, s.addHeads(revision.Timestamp(at), w.headsAt[at]))
			} else {
				commit := w.commits[random.IntN(len(w.commits))]
				require.Equal(t, !arrived[commit], s.addCommit(commit), "seed %d", seed)
				arrived[commit] = true
			}
			released = append(released, s.release()...)

			proved := w.proved(arrived, reads)
			require.Len(t, released, int(proved.CommitsSince(&table.Lanes{})), "seed %d", seed)
			require.Equal(t, proved.LastChange(), s.released.LastChange(), "seed %d", seed)
			w.requireGaps(t, gapsOf(s), arrived, reads[len(reads)-1])
		}
		require.Equal(t, w.commits, released, "seed %d", seed)
		require.Zero(t, s.bytes)
		require.Zero(t, s.waitingSince())
	}
}

func gapsOf(s *sequencer) (gaps []table.Run) {
	for lane := range s.newest {
		for gap, found := s.nextGap(lane, 0); found; gap, found = s.nextGap(lane, gap.Last) {
			gaps = append(gaps, gap)
		}
	}
	return gaps
}

// proved returns the last of the reads that lies before every missing commit.
func (w world) proved(arrived map[*table.Commit]bool, reads []int) (heads table.Lanes) {
	for _, at := range reads {
		for _, commit := range w.commits {
			if !arrived[commit] && commit.At <= revision.Timestamp(at) {
				return heads
			}
		}
		heads = w.headsAt[at]
	}
	return heads
}

func (w world) requireGaps(t *testing.T, gaps []table.Run, arrived map[*table.Commit]bool, lastRead int) {
	for _, commit := range w.commits {
		named := false
		for _, gap := range gaps {
			named = named || gap.Lane == commit.Lane && gap.First <= commit.Sequence && commit.Sequence <= gap.Last
		}
		if missing := !arrived[commit] && commit.At <= revision.Timestamp(lastRead); named != missing {
			t.Fatalf("the gaps %+v are wrong about %+v", gaps, commit)
		}
	}
	for _, gap := range gaps {
		require.Equal(t, gap.Last, w.headsAt[gap.At][gap.Lane].Sequence, "a direct read would start at the wrong commit")
	}
}

func TestLongStallLosesNothing(t *testing.T) {
	w := newWorld(rand.New(rand.NewPCG(1, 0)), 2*maxCheckpoints, 3)
	s := newSequencer(table.Lanes{})
	for at, heads := range w.headsAt {
		require.NoError(t, s.addHeads(revision.Timestamp(at), heads))
	}
	require.Len(t, s.checkpoints, maxCheckpoints)
	for _, commit := range w.commits {
		s.addCommit(commit)
	}
	require.Equal(t, w.commits, s.release())
}

func TestHeadsThatGoBackAreRefused(t *testing.T) {
	s := newSequencer(table.Lanes{3: {Sequence: 5, Revision: 5000}})
	for _, head := range []table.Head{{}, {Sequence: 5, Revision: 6000}, {Sequence: 6, Revision: 5000}} {
		require.ErrorIs(t, s.addHeads(7, table.Lanes{3: head}), table.ErrBadLane)
	}
}
