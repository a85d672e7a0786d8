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
	pending, err := s.submit(ctx, w)
	if err != nil {
		return Result{}, err
	}
	return pending.wait()
}

// WriteAll queues all the writes before it waits, so that they share commits.
// Each has its own outcome; the error is the first that any of them met.
func (s *Store) WriteAll(ctx context.Context, writes []Write) ([]Result, error) {
	var first error
	submitted := make([]*pendingWrite, 0, len(writes))
	for _, w := range writes {
		pending, err := s.submit(ctx, w)
		if err != nil {
			first = err
			break
		}
		submitted = append(submitted, pending)
	}
	results := make([]Result, len(writes))
	for i, pending := range submitted {
		var err error
		if results[i], err = pending.wait(); first == nil {
			first = err
		}
	}
	return results, first
}

// submit refuses whatever Spanner would, so that no write fails the others in its commit.
func (s *Store) submit(ctx context.Context, w Write) (*pendingWrite, error) {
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
	pending := &pendingWrite{Write: w, ctx: ctx, done: make(chan struct{})}
	return pending, s.queue.add(pending)
}

type pendingWrite struct {
	Write
	ctx    context.Context
	done   chan struct{}
	result Result
	err    error
}

func (p *pendingWrite) size() int { return len(p.Key) + len(p.Value) }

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
