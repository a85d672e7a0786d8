// Package sequencer puts commits in revision order, and proves that none is missing.
//
// Commits arrive in any order, and more than once. A read of the lane heads
// names every commit up to its timestamp, so once each lane is held without a gap
// up to its head, those commits can be released, whatever idle change-stream
// partitions have yet to say. The package does no I/O and reads no clock.
package sequencer

import (
	"cmp"
	"errors"
	"slices"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ErrRegressed means that a lane went backwards, which only an external write can cause.
var ErrRegressed = errors.New("a lane's sequence number went backwards")

// maxCheckpoints bounds the queue during a stall. Past it, releases only get coarser.
const maxCheckpoints = 4096

// Sequencer is not safe for concurrent use.
type Sequencer struct {
	// For each lane, released ≤ held, and released ≤ newest.
	released, newest table.Lanes
	// held is the sequence number up to which each lane has no gap.
	held [revision.Lanes]int64
	// pending holds exactly the commits above released.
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

// New returns a sequencer that has released everything up to start.
func New(start table.Lanes) *Sequencer {
	s := &Sequencer{released: start, newest: start}
	for lane, head := range start {
		s.held[lane] = head.Sequence
		s.pending[lane] = map[int64]*table.Commit{}
	}
	return s
}

// AddCommit takes a whole commit, and reports whether it was new.
func (s *Sequencer) AddCommit(commit *table.Commit) bool {
	lane := commit.Lane
	if commit.Sequence <= s.held[lane] || s.pending[lane][commit.Sequence] != nil {
		return false
	}
	s.pending[lane][commit.Sequence] = commit
	s.bytes += commit.Size()
	for s.pending[lane][s.held[lane]+1] != nil {
		s.held[lane]++
	}
	return true
}

// AddHeads takes a read of the heads that is no older than the earlier ones.
func (s *Sequencer) AddHeads(readAt revision.Timestamp, heads table.Lanes) error {
	for lane, head := range heads {
		if known := s.newest[lane]; head != known && (head.Sequence <= known.Sequence || head.Revision <= known.Revision) {
			return ErrRegressed
		}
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

// Release returns the commits that can now be proved complete, in revision order.
func (s *Sequencer) Release() []*table.Commit {
	satisfied := 0
	for satisfied < len(s.checkpoints) && s.holds(&s.checkpoints[satisfied].heads) {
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
	slices.SortFunc(commits, func(a, b *table.Commit) int {
		return cmp.Or(cmp.Compare(a.At, b.At), cmp.Compare(a.Lane, b.Lane))
	})
	return commits
}

func (s *Sequencer) holds(heads *table.Lanes) bool {
	for lane, head := range heads {
		if s.held[lane] < head.Sequence {
			return false
		}
	}
	return true
}

// Released returns the revision up to which every commit has been released.
func (s *Sequencer) Released() revision.Revision { return s.released.LastChange() }

// Covers reports whether a read of the heads already includes commit. If not,
// its release needs a new one.
func (s *Sequencer) Covers(commit *table.Commit) bool {
	return commit.Sequence <= s.newest[commit.Lane].Sequence
}

// WaitingSince returns the timestamp of the oldest unreleased read, or zero.
func (s *Sequencer) WaitingSince() revision.Timestamp {
	if len(s.checkpoints) == 0 {
		return 0
	}
	return s.checkpoints[0].readAt
}

// PendingBytes returns the size of the commits that are held back.
func (s *Sequencer) PendingBytes() int64 { return s.bytes }

// Gap is a run of commits on one lane that exist and have not arrived.
type Gap struct {
	Lane        int
	First, Last int64
	// At is a time at which Last was the lane's head.
	At revision.Timestamp
}

// Gaps returns what is missing below the newest heads.
func (s *Sequencer) Gaps() []Gap {
	var gaps []Gap
	for lane, head := range s.newest {
		next := s.held[lane] + 1
		if next > head.Sequence {
			continue
		}
		var above []int64
		for sequence := range s.pending[lane] {
			if sequence > next && sequence <= head.Sequence {
				above = append(above, sequence)
			}
		}
		slices.Sort(above)
		for _, sequence := range above {
			if sequence > next {
				gaps = append(gaps, Gap{Lane: lane, First: next, Last: sequence - 1, At: s.pending[lane][sequence].At - 1})
			}
			next = sequence + 1
		}
		if next <= head.Sequence {
			gaps = append(gaps, Gap{Lane: lane, First: next, Last: head.Sequence, At: head.Revision.Timestamp()})
		}
	}
	return gaps
}
