package engine

import (
	"context"
	"slices"

	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// A batch fills ten commits, and stays well below what the committer will queue. Its bytes count old values too.
const (
	BatchWrites = 10 * revision.Slots
	BatchBytes  = 8 << 20
	// bulkWrites takes the place of BatchWrites in bulk, and keeps all of its transactions busy for five commits.
	bulkWrites = 5 * kv.BulkTransactions * revision.Slots
)

// Batch is a command's many writes, which share commits. Each is guarded as by
// Cluster.Write, and they have no order between two flushes. It is not safe for concurrent use.
type Batch struct {
	// Before, unless it is nil, runs before each flush of some writes.
	Before func(context.Context) error

	cluster *Cluster
	// restore is zero unless the batch is that of a restore, and then the revision before its first write.
	restore revision.Revision
	bulk    bool
	writes  []table.Write
	done    []func(table.Result) error
	bytes   int
}

// leastBulk is the number of writes that take a few seconds without bulk.
const leastBulk = 20_000

// Expect says how many writes will come. If they are many, and no other cluster
// is in use, the batch makes more of them at once. That can take all of an instance's CPU.
func (b *Batch) Expect(ctx context.Context, writes int64) error {
	if writes < leastBulk {
		return nil
	}
	all, err := b.cluster.engine.Inspect(ctx, "/")
	if err != nil {
		return err
	}
	if b.bulk = !slices.ContainsFunc(all.records, func(r Record) bool { return r.State == Serving }); b.bulk {
		b.cluster.engine.store.AllowBulk()
	}
	return nil
}

// Capacity is the number of writes that fill the batch.
func (b *Batch) Capacity() int {
	if b.bulk {
		return bulkWrites
	}
	return BatchWrites
}

// Add queues a write, and flushes if the batch is then full. done, unless it is nil, hears of its outcome.
func (b *Batch) Add(ctx context.Context, w table.Write, done func(table.Result) error) error {
	w, err := b.cluster.guarded(w, nil)
	if err != nil {
		return err
	}
	b.writes, b.done = append(b.writes, w), append(b.done, done)
	b.bytes += len(w.Value) + w.Replaces
	if len(b.writes) < b.Capacity() && b.bytes < BatchBytes {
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
	if err == nil && b.restore != 0 && len(writes) > 0 {
		_, err = b.cluster.engine.store.Write(ctx, history.NoteOfRestore(b.restore, results))
	}
	for i := 0; i < len(results) && err == nil; i++ {
		if done[i] != nil {
			err = done[i](results[i])
		}
	}
	return err
}
