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
	// Bulk marks one of a flood of writes, which ordinary ones should not wait behind.
	Bulk bool
}

// Seconds returns a TTL of n seconds, without overflow.
func Seconds(n uint64) time.Duration {
	return time.Duration(min(n, uint64(maxTTL/time.Second))) * time.Second
}

func (w *Write) matches(row *table.Row) bool {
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
		if results[i], err = w.wait(); first == nil {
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
}

// size is the memory that the write holds while it waits.
func (p *pendingWrite) size() int { return len(p.Key) + len(p.Value) }

// weight is what it adds to a commit.
func (p *pendingWrite) weight() int { return p.size() + p.Replaces }

func (p *pendingWrite) finish(result Result, err error) {
	p.result, p.err = result, err
	close(p.done)
}

func (p *pendingWrite) wait() (Result, error) {
	select {
	case <-p.done:
		return p.result, p.err
	case <-p.ctx.Done():
		return Result{}, p.ctx.Err()
	}
}
