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

// Audience says whom a replay is for. Each has a reader of its own, and the feed's
// catch-up a third, so that none waits for another.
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
	shared   *replays
	keys     table.Range
	audience Audience
	size     windowSize
	// inside is the end of the window that it last took from.
	inside revision.Revision
	waited time.Duration
}

// NewReplay returns a replay of the changes to keys.
func (f *Feed) NewReplay(keys table.Range, audience Audience) *Replay {
	return &Replay{shared: f.replays, keys: keys, audience: audience}
}

// Next fills buffer's capacity with the changes above from and up to through,
// where from < through ≤ to. to must not be above the current revision. History
// that is gone, compacted or too long to read gives table.ErrHistoryGone.
func (r *Replay) Next(ctx context.Context, from, to revision.Revision, buffer []table.Change) (changes []table.Change, through revision.Revision, err error) {
	if from < r.shared.feed.store.LastHeads().Floor {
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
	kept, asked := r.shared.find(r.audience, request{from: from, to: to, size: size})
	if kept == nil {
		defer r.shared.withdraw(r.audience, asked)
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
