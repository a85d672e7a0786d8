package spannerstore

import (
	"context"
	"slices"
	"time"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// cursor takes one watch through its changes, in order: from the broadcaster, or
// from Spanner while it is behind the broadcaster's history.
type cursor struct {
	*subscription
	watch    engine.Watch
	audience history.Audience
	// replay is nil unless the cursor is behind.
	replay *engine.Replay
	buffer [takeLimit]table.Change
	idle   bool
}

func (b *Backend) newCursor(watch engine.Watch, audience history.Audience) *cursor {
	return &cursor{subscription: b.broadcaster.subscribe(watch.Keys(), watch.Since(), watch.After()), watch: watch, audience: audience}
}

// next waits for a delivery with changes or progress. The changes are valid until
// the next call. Each tick asks for a report of progress.
func (c *cursor) next(ctx context.Context, tick <-chan time.Time) (delivery, error) {
	clear(c.buffer[:])
	for {
		if c.idle {
			c.replay = nil
			select {
			case <-ctx.Done():
			case <-c.woken:
			case <-tick:
				c.reportProgress()
			}
		}
		if err := ctx.Err(); err != nil {
			return delivery{}, err
		}
		next, err := c.take(c.buffer[:0])
		if err == nil && next.replayFrom != next.replayTo {
			next.changes, err = c.readReplay(ctx, next.replayFrom, next.replayTo)
		}
		if slices.ContainsFunc(next.changes, func(change table.Change) bool { return !c.keys.Contains(change.Key) }) {
			// It is the record, which has closed the keys.
			return delivery{}, table.ErrBelowFloor
		}
		c.idle = next.idle
		if err != nil || len(next.changes) > 0 || next.progress != 0 {
			return next, err
		}
	}
}

// putBack lets go of the last delivery's changes from first on, and makes the next begin with them.
func (c *cursor) putBack(first revision.Revision) {
	clear(c.buffer[slices.IndexFunc(c.buffer[:], func(change table.Change) bool { return change.Revision == first }):])
	c.idle = false
	c.rewind(first - 1)
}

func (c *cursor) readReplay(ctx context.Context, from, to revision.Revision) ([]table.Change, error) {
	if c.replay == nil {
		c.replay = c.watch.NewReplay(c.audience)
	}
	changes, through, err := c.replay.Next(ctx, from, to, c.buffer[:0])
	if err == nil {
		c.replayed(through)
	}
	return changes, err
}
