package history

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// commitOn returns a commit whose time is ten times its sequence number.
func commitOn(lane int, sequence int64) *table.Commit {
	return &table.Commit{Lane: lane, Sequence: sequence, At: revision.Timestamp(10 * sequence)}
}

func headOn(lane int, sequence int64) table.Head {
	return table.Head{Sequence: sequence, Revision: revision.New(commitOn(lane, sequence).At, lane, 0)}
}

func TestGapsAreExactlyTheMissingCommits(t *testing.T) {
	const lanes = 3
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		var start, end table.Lanes
		missing := map[[2]int64]bool{}
		for lane := range lanes {
			start[lane] = headOn(lane, random.Int64N(4))
			end[lane] = headOn(lane, start[lane].Sequence+random.Int64N(12))
			for sequence := start[lane].Sequence + 1; sequence <= end[lane].Sequence; sequence++ {
				missing[[2]int64{int64(lane), sequence}] = true
			}
		}
		c := newCoverage(&start, &end)
		for len(missing) > 0 {
			require.False(t, c.complete(), "seed %d", seed)
			commit := commitOn(random.IntN(lanes), 1+random.Int64N(16))
			id := [2]int64{int64(commit.Lane), commit.Sequence}
			require.Equal(t, missing[id], c.add(commit), "seed %d", seed)
			delete(missing, id)

			named := map[[2]int64]bool{}
			for _, gap := range c.gaps() {
				require.EqualValues(t, gap.Last, gap.At/10, "a direct read would start at the wrong commit")
				for sequence := gap.First; sequence <= gap.Last; sequence++ {
					named[[2]int64{int64(gap.Lane), sequence}] = true
				}
			}
			require.Equal(t, missing, named, "seed %d", seed)
		}
		require.True(t, c.complete(), "seed %d", seed)
	}
}

func TestWithoutTheFirstHeadsALaneNeedsAllFromItsEarliestCommit(t *testing.T) {
	c := newCoverageSince(45, &table.Lanes{headOn(0, 4), headOn(1, 9)})
	require.False(t, c.complete(), "the second lane's head lies in the stretch")
	require.True(t, c.add(commitOn(1, 9)))
	require.True(t, c.complete())
	require.True(t, c.add(commitOn(1, 6)))
	require.Equal(t, []table.Run{{Lane: 1, First: 7, Last: 8, At: 89}}, c.gaps())
}
