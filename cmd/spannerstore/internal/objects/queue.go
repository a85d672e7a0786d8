package objects

import (
	"context"
	"errors"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// backlog is how many changes may wait for a slow reader of the output.
const backlog = 10000

var (
	errOutputTooSlow = errors.New("changes came faster than the output was read, so some would be missed")
	errHistoryBroken = errors.New("the history has a gap, so some changes would be missed; list and watch again. " +
		"A write with SQL makes one, and so does a pause that is longer than version retention")
)

// Queue takes the selected changes from the feed, so that the feed never waits for the output.
type Queue struct {
	selected *Selection
	changes  chan table.Change
	started  bool
	// ended is set before changes is closed.
	ended error
}

// NewQueue returns a sink for the engine's Follow.
func (s *Selection) NewQueue() *Queue {
	return &Queue{selected: s, changes: make(chan table.Change, backlog)}
}

// Publish implements feed.Sink.
func (q *Queue) Publish(changes []table.Change, _ revision.Revision) {
	for _, change := range changes {
		if q.ended != nil || !q.selected.Contains(change.Key) {
			continue
		}
		select {
		case q.changes <- change:
		default:
			q.end(errOutputTooSlow)
		}
	}
}

// SkipChangesUpTo implements feed.Sink. The first call only says where the feed starts.
func (q *Queue) SkipChangesUpTo(revision.Revision) {
	if q.started {
		q.end(errHistoryBroken)
	}
	q.started = true
}

// EndWatchesBelow implements feed.Sink.
func (q *Queue) EndWatchesBelow(revision.Revision) { q.end(errHistoryBroken) }

func (q *Queue) end(cause error) {
	if q.ended == nil {
		q.ended = cause
		close(q.changes)
	}
}

// Drain visits the changes in order, and fails at the first that would be missed.
// It returns nil when ctx ends, which is how a user stops a watch.
func (q *Queue) Drain(ctx context.Context, visit func(table.Change) error) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case change, open := <-q.changes:
			if !open {
				return q.ended
			}
			if err := visit(change); err != nil {
				return err
			}
		}
	}
}
