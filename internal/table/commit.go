package table

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/spannerstore/spannerstore/internal/revision"
)

// Kind says what a change did to its key.
type Kind uint8

// The kinds of change.
const (
	Created Kind = iota + 1
	Updated
	Deleted
)

// Change is one key's change. Its bytes are shared and never modified.
type Change struct {
	Key      string
	Kind     Kind
	Revision revision.Revision
	// Value is nil for Deleted.
	Value []byte
	// Previous is nil for Created.
	Previous []byte
	// PreviousExpiry is about when the previous row would have expired, or zero if it had no TTL.
	// Only history needs it, so a server's own commits leave it out.
	PreviousExpiry revision.Timestamp
}

// Size is about the memory that c uses.
func (c *Change) Size() int64 {
	return int64(rowOverhead + len(c.Key) + len(c.Value) + len(c.Previous))
}

// Commit is a whole write transaction. Lane and Sequence identify it.
type Commit struct {
	Lane     int
	Sequence int64
	At       revision.Timestamp
	// Changes are in slot order.
	Changes []Change
}

// Size is about the memory that c uses.
func (c *Commit) Size() int64 {
	size := int64(64)
	for i := range c.Changes {
		size += c.Changes[i].Size()
	}
	return size
}

// SortCommits puts commits in revision order.
func SortCommits(commits []*Commit) {
	slices.SortFunc(commits, func(a, b *Commit) int {
		return cmp.Or(cmp.Compare(a.At, b.At), cmp.Compare(a.Lane, b.Lane))
	})
}

// ChangesOf returns the changes of commits, in their order. They may be a commit's own.
func ChangesOf(commits []*Commit) (changes []Change) {
	if len(commits) == 1 {
		return commits[0].Changes
	}
	for _, commit := range commits {
		changes = append(changes, commit.Changes...)
	}
	return changes
}

// Run is the commits of one lane from sequence number First to Last.
type Run struct {
	Lane        int
	First, Last int64
	// At is a time at which Last was the lane's head.
	At revision.Timestamp
}

// Head is a lane's last commit. It is zero for a lane that was never used.
type Head struct {
	Sequence int64
	Revision revision.Revision
}

// Lanes is the head of every lane, as one read saw them.
type Lanes [revision.Lanes]Head

// LastChange returns the highest head: the revision that was current at the read.
func (h *Lanes) LastChange() revision.Revision {
	var highest revision.Revision
	for _, head := range h {
		highest = max(highest, head.Revision)
	}
	return highest
}

// Follow returns ErrBadLane unless commits alone can have led from earlier to h.
func (h *Lanes) Follow(earlier *Lanes) error {
	for lane, head := range h {
		if was := earlier[lane]; head != was && (head.Sequence <= was.Sequence || head.Revision <= was.Revision) {
			return fmt.Errorf("%w: its sequence number went backwards", ErrBadLane)
		}
	}
	return nil
}

// CommitsSince returns how many commits lie between earlier and h.
func (h *Lanes) CommitsSince(earlier *Lanes) int64 {
	var commits int64
	for lane := range h {
		commits += h[lane].Sequence - earlier[lane].Sequence
	}
	return commits
}
