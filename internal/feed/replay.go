package feed

import (
	"context"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// replayBudget is how long in all a replay waits for windows. Past that, a new list is quicker.
const replayBudget = 25 * time.Second

var errTooFarBehind = fmt.Errorf("%w: the changes since could not be read in %s", table.ErrHistoryGone, replayBudget)

// Reader says whom a replay is for. Each has one window read at a time, apart from
// the others and from the feed's catch-up, so that none waits for another.
type Reader struct {
	Audience Audience
	// Tenant is empty unless the watch is from a tenant of the etcd endpoint.
	Tenant string
}

// Audience is the kind of a watch.
type Audience int

// The audiences.
const (
	ForClient Audience = iota
	ForWatchCache
	audiences
)

// Replay takes one watch through history that is no longer in memory. Between
// calls it holds nothing, so a slow watch delays no other and pins no window.
type Replay struct {
	shared *replays
	keys   table.Range
	reader Reader
	size   windowSize
	// inside is the end of the window that it last took from.
	inside revision.Revision
	waited time.Duration
}

// NewReplay returns a replay of the changes to keys.
func (f *Feed) NewReplay(keys table.Range, reader Reader) *Replay {
	return &Replay{shared: f.replays, keys: keys, reader: reader}
}

// Next fills buffer's capacity with the changes above from and up to through,
// where from < through ≤ to. to must not be above the current revision. History
// that is gone, compacted or too long to read gives table.ErrHistoryGone.
func (r *Replay) Next(ctx context.Context, from, to revision.Revision, buffer []table.Change) (changes []table.Change, through revision.Revision, err error) {
	// etcd's clients may ask for the change at the floor itself.
	if heads := r.shared.feed.store.LastHeads(); from+1 < heads.Floor || from < heads.Reset {
		return nil, 0, table.ErrBelowFloor
	}
	found, err := r.windowAt(ctx, from, to)
	if err != nil {
		return nil, 0, err
	}
	r.inside, changes = found.through, buffer[:0]
	for _, change := range found.after(from) {
		if change.Revision > to {
			break
		}
		if r.keys.Contains(change.Key) {
			if changes = append(changes, change); len(changes) == cap(buffer) {
				return changes, change.Revision, nil
			}
		}
	}
	return changes, min(found.through, to), nil
}

func (r *Replay) windowAt(ctx context.Context, from, to revision.Revision) (*window, error) {
	size := r.size
	if from < r.inside {
		// If its window has been dropped meanwhile, the watch is too slow for one of that size.
		size.set(float64(size.commits()) / (2 * windowGrowth))
	}
	kept, asked := r.shared.find(request{reader: r.reader, from: from, to: to, size: size})
	if kept == nil {
		defer r.shared.withdraw(asked)
		started, budget := time.Now(), time.NewTimer(replayBudget-r.waited)
		defer budget.Stop()
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-budget.C:
			return nil, errTooFarBehind
		case <-asked.done:
		}
		if r.waited += time.Since(started); asked.err != nil {
			return nil, asked.err
		}
		kept = asked.answer
	}
	r.size = kept.nextSize
	return kept.window, nil
}
