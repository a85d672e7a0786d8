package past

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

var errPageFull = errors.New("the page is full")

// sequences has the number of each lane's last commit, where that is known.
type sequences map[int]int64

// page is the changestream.Receiver of a stretch of time, both ends included.
// The stream has no order across partitions, so a page is sorted once it is whole.
type page struct {
	start, end revision.Timestamp
	limit      int64
	wanted     func(key string) bool
	stop       context.CancelCauseFunc

	mu         sync.Mutex
	downloaded int64
	// latest is the time of the newest record downloaded.
	latest revision.Timestamp
	// Both maps drop what the stream repeats.
	changes map[changeID]Change
	commits [revision.Lanes]map[int64]bool
	// renumbered means that an external write touched a lane, so gaps prove nothing.
	renumbered bool
}

type changeID struct {
	revision revision.Revision
	key      string
}

func newPage(start, end revision.Timestamp, limit int64, wanted func(string) bool) *page {
	p := &page{start: start, end: end, limit: limit, wanted: wanted, changes: map[changeID]Change{}}
	for lane := range p.commits {
		p.commits[lane] = map[int64]bool{}
	}
	return p
}

func (p *page) Wants(revision.Timestamp) bool { return true }

func (p *page) Downloaded(at revision.Timestamp, bytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.downloaded, p.latest = p.downloaded+bytes, max(p.latest, at)
	// One microsecond cannot be divided.
	if p.downloaded > p.limit && p.end > p.start {
		p.stop(errPageFull)
	}
}

func (p *page) Streamed(transaction changestream.Transaction) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.renumbered = p.renumbered || transaction.TouchesLanes()
	for _, key := range transaction.External {
		p.add(Change{Change: table.Change{Key: key, Revision: transaction.At.Last()}, External: true})
	}
	if commit := transaction.Commit; commit != nil {
		p.commits[commit.Lane][commit.Sequence] = true
		for _, change := range commit.Changes {
			p.add(Change{Change: change})
		}
	}
}

func (p *page) add(change Change) {
	if !table.System.Contains(change.Key) && p.wanted(change.Key) {
		p.changes[changeID{change.Revision, change.Key}] = change
	}
}

func (p *page) inOrder() []Change {
	return slices.SortedFunc(maps.Values(p.changes), func(a, b Change) int {
		return cmp.Or(cmp.Compare(a.Revision, b.Revision), cmp.Compare(a.Key, b.Key))
	})
}

// leadsFrom reports whether the page has every commit between two sets of
// sequences, and returns all that is then known of those at its end.
func (p *page) leadsFrom(before, atEnd sequences) (reached sequences, whole bool) {
	if p.renumbered {
		return atEnd, true
	}
	reached = maps.Clone(before)
	for lane, commits := range p.commits {
		for _, sequence := range slices.Sorted(maps.Keys(commits)) {
			if last, known := reached[lane]; known && sequence != last+1 {
				return nil, false
			}
			reached[lane] = sequence
		}
	}
	for lane, head := range atEnd {
		if last, known := reached[lane]; known && last != head {
			return nil, false
		}
		reached[lane] = head
	}
	return reached, true
}
