package spannerstore

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// cursor takes one watch through its changes, in order: from the broadcaster, or
// from Spanner while it is behind the broadcaster's history.
type cursor struct {
	*subscription
	feed   *feed.Feed
	reader feed.Reader
	// replay is nil unless the cursor is behind.
	replay *feed.Replay
	buffer [takeLimit]table.Change
	idle   bool
}

func (b *Backend) newCursor(keys table.Range, after revision.Revision, reader feed.Reader) *cursor {
	return &cursor{subscription: b.broadcaster.subscribe(keys, after), feed: b.feed, reader: reader}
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
		if c.idle = next.idle; err != nil || len(next.changes) > 0 || next.progress != 0 {
			return next, err
		}
	}
}

func (c *cursor) readReplay(ctx context.Context, from, to revision.Revision) ([]table.Change, error) {
	if c.replay == nil {
		c.replay = c.feed.NewReplay(c.keys, c.reader)
	}
	changes, through, err := c.replay.Next(ctx, from, to, c.buffer[:0])
	if err == nil {
		c.replayed(through)
	}
	return changes, err
}
