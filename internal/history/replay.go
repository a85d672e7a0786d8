package history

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

// Audience says whether a watch is a client's, or that of an apiserver's watch cache.
type Audience int

// The audiences.
const (
	ForClient Audience = iota
	ForWatchCache
	audiences
)

// Replay takes one watch through history that is no longer in memory. Between
// calls it uses nothing, so a slow watch delays no other and keeps no window in memory.
type Replay struct {
	shared *Windows
	wanted func(*table.Change) bool
	reader Reader
	size   WindowSize
	// inside is the end of the window that it last took from.
	inside revision.Revision
	waited time.Duration
}

// NewReplay returns a replay of the changes that are wanted.
func (w *Windows) NewReplay(wanted func(*table.Change) bool, reader Reader) *Replay {
	return &Replay{shared: w, wanted: wanted, reader: reader}
}

// Next fills buffer's capacity with the changes above from and up to through,
// where from < through ≤ to. to must not be above the current revision. History
// that is gone or too long to read gives table.ErrHistoryGone.
func (r *Replay) Next(ctx context.Context, from, to revision.Revision, buffer []table.Change) (changes []table.Change, through revision.Revision, err error) {
	found, err := r.windowAt(ctx, from, to)
	if err != nil {
		return nil, 0, err
	}
	r.inside, changes = found.Through, buffer[:0]
	for _, change := range found.After(from) {
		if change.Revision > to {
			break
		}
		if r.wanted(&change) {
			changes = append(changes, change)
			if len(changes) == cap(buffer) {
				return changes, change.Revision, nil
			}
		}
	}
	return changes, min(found.Through, to), nil
}

func (r *Replay) windowAt(ctx context.Context, from, to revision.Revision) (*Window, error) {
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
		r.waited += time.Since(started)
		if asked.err != nil {
			return nil, asked.err
		}
		kept = asked.answer
	}
	r.size = kept.nextSize
	return kept.Window, nil
}
