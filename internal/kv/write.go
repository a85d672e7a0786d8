package kv

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

var (
	// ErrKeyTooLong refuses a write at once.
	ErrKeyTooLong = fmt.Errorf("the storage key is longer than the limit of %d bytes", table.MaxKeyBytes)
	// ErrValueTooLarge refuses a write at once.
	ErrValueTooLarge = fmt.Errorf("the stored object is larger than the limit of %d bytes", table.MaxValueBytes)
	// ErrOverloaded refuses a write at once. It may be sent again.
	ErrOverloaded = errors.New("too many writes are waiting for Spanner")
	// ErrUnknownOutcome means that a write was applied once or not at all.
	ErrUnknownOutcome = errors.New("the write may or may not have been applied")
)

// The values of Write.Expect that are not a row's revision.
const (
	Absent      revision.Revision = 0
	AnyRevision revision.Revision = -1
)

// maxTTL keeps a deadline far from overflow.
const maxTTL = 100 * 365 * 24 * time.Hour

// Write replaces or deletes one key if it has the expected revision. The store
// keeps Value, so the caller must not modify it afterwards.
type Write struct {
	Key    string
	Expect revision.Revision
	Delete bool
	Value  []byte
	// TTL is rounded up to whole seconds. Zero clears an earlier one.
	TTL time.Duration
	// Replaces is the size of the old value, if it is known. It only sizes batches.
	Replaces int
	// Flow names whose write it is: a tenant, or a chore such as expiry. Flows take turns.
	// It is empty for a server that has no tenants, whose writes never count as a flood.
	Flow string
	// When, unless it is nil, is a further condition on the row, which is nil if there is none. The whole transaction waits for it.
	When func(current *table.Row) bool
	// KeepPrevious asks for Result.Previous.
	KeepPrevious bool
	// Applied, unless it is nil, is called once the write is, even if nobody waits for it any more. It must not block.
	Applied func()
	// Guard is zero for a write that depends on no other row.
	Guard Guard
}

// Guard makes a write depend on other rows. The transaction's opening read fetches
// them, so Spanner aborts the commit if one has changed since, however late it comes.
type Guard struct {
	Keys []string
	// Check gets those of the rows that exist, and the write's own or nil. Its error refuses the write. It must not block.
	Check func(rows []table.Row, current *table.Row) error
}

func (g Guard) check(read map[string]*table.Row, current *table.Row) error {
	if g.Check == nil {
		return nil
	}
	var rows []table.Row
	for _, key := range g.Keys {
		if row := read[key]; row != nil {
			rows = append(rows, *row)
		}
	}
	return g.Check(rows, current)
}

// Seconds returns a TTL of n seconds, without overflow.
func Seconds(n uint64) time.Duration {
	return time.Duration(min(n, uint64(maxTTL/time.Second))) * time.Second
}

func (w *Write) matches(row *table.Row) bool {
	if w.When != nil && !w.When(row) {
		return false
	}
	if row == nil {
		return !w.Delete && w.Expect <= Absent
	}
	return w.Expect == AnyRevision || w.Expect == row.Revision
}

// Result is a write's outcome.
type Result struct {
	// Applied is false for a conflict, and for a delete of a missing key.
	Applied bool
	// Revision is that of an applied write.
	Revision revision.Revision
	// Current is the row that a conflict met, or nil if there was none.
	Current *table.Row
	// Previous is the row that an applied write replaced, if there was one and the write asked for it.
	Previous *table.Row
}

// Write applies w at most once. A write whose context ends may still be applied.
func (s *Store) Write(ctx context.Context, w Write) (Result, error) {
	results, err := s.WriteAll(ctx, []Write{w})
	return results[0], err
}

// WriteAll queues all the writes before it waits, so that they share commits.
// Each has its own outcome; the error is the first that any of them met.
func (s *Store) WriteAll(ctx context.Context, writes []Write) ([]Result, error) {
	results, pending := make([]Result, len(writes)), make([]*pendingWrite, len(writes))
	for i, w := range writes {
		var err error
		if pending[i], err = s.prepare(ctx, w); err != nil {
			return results, err
		}
	}
	queued, first := s.queue.add(pending...)
	for i, w := range pending[:queued] {
		var err error
		if results[i], err = s.wait(w); first == nil {
			first = err
		}
	}
	return results, first
}

// prepare refuses whatever Spanner would, so that no write fails the others in its commit.
func (s *Store) prepare(ctx context.Context, w Write) (*pendingWrite, error) {
	switch {
	case len(w.Key) > table.MaxKeyBytes:
		return nil, ErrKeyTooLong
	case len(w.Value) > table.MaxValueBytes:
		return nil, ErrValueTooLarge
	case ctx.Err() != nil:
		return nil, ctx.Err()
	}
	w.TTL = (min(max(w.TTL, 0), maxTTL) + time.Second - 1).Truncate(time.Second)
	if w.TTL > 0 && s.LastHeads() == nil {
		// The expiry hint needs Spanner's clock.
		if _, err := s.Heads(ctx); err != nil {
			return nil, err
		}
	}
	if w.Replaces == 0 {
		w.Replaces = s.sizeOf(w.Key)
	}
	return &pendingWrite{Write: w, ctx: ctx, submitted: time.Now(), done: make(chan struct{})}, nil
}

type pendingWrite struct {
	Write
	ctx       context.Context
	submitted time.Time
	// reruns counts the transactions with this write that had no effect.
	reruns int
	done   chan struct{}
	result Result
	err    error

	// The queue's lock guards these.
	line    *line
	counted load
}

// size is the memory that the write uses while it waits.
func (p *pendingWrite) size() int { return len(p.Key) + len(p.Value) }

// commitBytes is what it adds to a commit.
func (p *pendingWrite) commitBytes() int { return p.size() + p.Replaces }

func (p *pendingWrite) cost() int     { return p.commitBytes() + slotCost }
func (p *pendingWrite) isLarge() bool { return p.commitBytes() >= largeWriteBytes }

// fitsAfter reports whether the write may join a batch that has so many bytes. The first always may.
func (p *pendingWrite) fitsAfter(bytes int) bool {
	most := maxBatchBytes
	if p.Flow != "" {
		most = flowBatchBytes
	}
	return bytes == 0 || bytes+p.commitBytes() <= most
}

func (p *pendingWrite) finish(result Result, err error) {
	if result.Applied && p.Applied != nil {
		p.Applied()
	}
	p.result, p.err = result, err
	close(p.done)
}

func failAll(writes []*pendingWrite, err error) {
	for _, w := range writes {
		w.finish(Result{}, err)
	}
}

func (s *Store) wait(w *pendingWrite) (Result, error) {
	select {
	case <-w.done:
		return w.result, w.err
	case <-w.ctx.Done():
		s.queue.withdraw(w)
		return Result{}, w.ctx.Err()
	}
}
