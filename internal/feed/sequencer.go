package feed

import (
	"slices"
	"sort"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// maxCheckpoints bounds the queue during a stall. Past it, releases only get coarser.
const maxCheckpoints = 4096

// sequencer puts commits in revision order, and proves that none is missing.
//
// Commits arrive in any order, and more than once. A read of the heads names every
// commit up to its timestamp, so once each lane has arrived without a gap up to its
// head, those commits can be released, whatever idle partitions have yet to say.
type sequencer struct {
	// Invariant: for each lane, released ≤ gapless, and released ≤ newest.
	released, newest table.Lanes
	// gapless is the sequence number up to which each lane has no gap.
	gapless [revision.Lanes]int64
	// Invariant: pending contains exactly the commits above released, and bytes is their size.
	pending [revision.Lanes]map[int64]*table.Commit
	bytes   int64
	// checkpoints are the unreleased reads of the heads, oldest first. Keeping
	// only the newest would starve: under load it is never satisfied.
	checkpoints []checkpoint
}

type checkpoint struct {
	readAt revision.Timestamp
	heads  table.Lanes
}

// newSequencer returns a sequencer that has released everything up to start.
func newSequencer(start table.Lanes) *sequencer {
	s := &sequencer{released: start, newest: start}
	for lane, head := range start {
		s.gapless[lane] = head.Sequence
		s.pending[lane] = map[int64]*table.Commit{}
	}
	return s
}

// addCommit takes a whole commit, and reports whether it was new.
func (s *sequencer) addCommit(commit *table.Commit) bool {
	lane := commit.Lane
	if commit.Sequence <= s.gapless[lane] || s.pending[lane][commit.Sequence] != nil {
		return false
	}
	s.pending[lane][commit.Sequence] = commit
	s.bytes += commit.Size()
	for s.pending[lane][s.gapless[lane]+1] != nil {
		s.gapless[lane]++
	}
	return true
}

// addHeads takes a read of the heads that is no older than the earlier ones.
func (s *sequencer) addHeads(readAt revision.Timestamp, heads table.Lanes) error {
	if err := heads.Follow(&s.newest); err != nil {
		return err
	}
	if heads == s.newest {
		return nil
	}
	s.newest = heads
	if len(s.checkpoints) == maxCheckpoints {
		s.checkpoints[maxCheckpoints-1].heads = heads
	} else {
		s.checkpoints = append(s.checkpoints, checkpoint{readAt, heads})
	}
	return nil
}

// release returns the commits that can now be proved complete, in revision order.
func (s *sequencer) release() []*table.Commit {
	satisfied := 0
	for satisfied < len(s.checkpoints) && s.hasAllUpTo(&s.checkpoints[satisfied].heads) {
		satisfied++
	}
	if satisfied == 0 {
		return nil
	}
	heads := s.checkpoints[satisfied-1].heads
	s.checkpoints = slices.Delete(s.checkpoints, 0, satisfied)
	var commits []*table.Commit
	for lane, head := range heads {
		for sequence := s.released[lane].Sequence + 1; sequence <= head.Sequence; sequence++ {
			commit := s.pending[lane][sequence]
			delete(s.pending[lane], sequence)
			s.bytes -= commit.Size()
			commits = append(commits, commit)
		}
	}
	s.released = heads
	table.SortCommits(commits)
	return commits
}

func (s *sequencer) hasAllUpTo(heads *table.Lanes) bool {
	for lane, head := range heads {
		if s.gapless[lane] < head.Sequence {
			return false
		}
	}
	return true
}

// covers reports whether a read of the heads already includes commit. If not,
// its release needs a new one.
func (s *sequencer) covers(commit *table.Commit) bool {
	return commit.Sequence <= s.newest[commit.Lane].Sequence
}

// waitingSince returns the timestamp of the oldest unreleased read, or zero.
func (s *sequencer) waitingSince() revision.Timestamp {
	if len(s.checkpoints) == 0 {
		return 0
	}
	return s.checkpoints[0].readAt
}

// nextGap returns a lane's first run of missing commits above a sequence number. It
// ends at the first read of the heads that shows it, so that the oldest come first.
func (s *sequencer) nextGap(lane int, above int64) (gap table.Run, found bool) {
	first := max(above, s.gapless[lane]) + 1
	for first <= s.newest[lane].Sequence && s.pending[lane][first] != nil {
		first++
	}
	if first > s.newest[lane].Sequence {
		return table.Run{}, false
	}
	head := s.checkpoints[sort.Search(len(s.checkpoints), func(i int) bool { return s.checkpoints[i].heads[lane].Sequence >= first })].heads[lane]
	gap = table.Run{Lane: lane, First: first, Last: head.Sequence, At: head.Revision.Timestamp()}
	for sequence, commit := range s.pending[lane] {
		if sequence > first && sequence <= gap.Last {
			gap.Last, gap.At = sequence-1, commit.At-1
		}
	}
	return gap, true
}

// restartedAt returns a sequencer that starts from heads, with the commits that came after them.
func (s *sequencer) restartedAt(heads *kv.Heads) *sequencer {
	next := newSequencer(heads.Lanes)
	for _, lane := range s.pending {
		for _, commit := range lane {
			if commit.At > heads.ReadAt {
				next.addCommit(commit)
			}
		}
	}
	return next
}
