package engine

import (
	"context"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// A batch fills ten commits, and stays well below what the committer will queue. Its bytes count old values too.
const (
	BatchWrites = 10 * revision.Slots
	BatchBytes  = 8 << 20
)

// Batch is a command's many writes, which share commits. Each is guarded as by
// Cluster.Write, and they have no order between two flushes. It is not safe for concurrent use.
type Batch struct {
	// Before, unless it is nil, runs before each flush of some writes.
	Before func(context.Context) error

	cluster *Cluster
	writes  []table.Write
	done    []func(table.Result) error
	bytes   int
}

// Add queues a write, and flushes if the batch is then full. done, unless it is nil, hears of its outcome.
func (b *Batch) Add(ctx context.Context, w table.Write, done func(table.Result) error) error {
	w, err := b.cluster.guarded(w, nil)
	if err != nil {
		return err
	}
	b.writes, b.done = append(b.writes, w), append(b.done, done)
	b.bytes += len(w.Value) + w.Replaces
	if len(b.writes) < BatchWrites && b.bytes < BatchBytes {
		return nil
	}
	return b.Flush(ctx)
}

// Flush makes the queued writes. After an error, any of them may have been applied.
func (b *Batch) Flush(ctx context.Context) error {
	writes, done := b.writes, b.done
	b.writes, b.done, b.bytes = nil, nil, 0
	if len(writes) > 0 && b.Before != nil {
		if err := b.Before(ctx); err != nil {
			return err
		}
	}
	results, err := b.cluster.engine.store.WriteAll(ctx, writes)
	for i := 0; i < len(results) && err == nil; i++ {
		if done[i] != nil {
			err = done[i](results[i])
		}
	}
	return err
}
