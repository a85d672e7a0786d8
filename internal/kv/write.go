package kv

import (
	"cmp"
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/spannerstore/spannerstore/internal/table"
)

// Write applies w at most once. A write whose context ends may still be applied.
func (s *Store) Write(ctx context.Context, w table.Write) (table.Result, error) {
	results, err := s.WriteAll(ctx, []table.Write{w})
	return results[0], err
}

// WriteAll queues all the writes before it waits, so that they share commits.
// Each has its own outcome; the error is the first that any of them met.
func (s *Store) WriteAll(ctx context.Context, writes []table.Write) ([]table.Result, error) {
	results, pending := make([]table.Result, len(writes)), make([]*pendingWrite, len(writes))
	for i, w := range writes {
		var err error
		if pending[i], err = s.prepare(ctx, w); err != nil {
			return results, err
		}
	}
	queued := len(pending)
	var first error
	if s.CommitHangs() {
		failAll(pending, errLocked)
	} else {
		queued, first = s.queue.add(pending...)
	}
	var apart errgroup.Group
	for i, w := range pending[:queued] {
		var err error
		if results[i], err = s.wait(w); errors.Is(err, errLocked) {
			apart.Go(func() (err error) {
				results[i], err = s.writeOnceUnlocked(ctx, writes[i])
				return err
			})
		} else if first == nil {
			first = err
		}
	}
	return results, cmp.Or(first, apart.Wait())
}

// prepare refuses whatever Spanner would, so that no write fails the others in its commit.
func (s *Store) prepare(ctx context.Context, w table.Write) (*pendingWrite, error) {
	switch {
	case len(w.Key) > table.MaxKeyBytes:
		return nil, table.ErrKeyTooLong
	case len(w.Value) > table.MaxValueBytes:
		return nil, table.ErrValueTooLarge
	case ctx.Err() != nil:
		return nil, ctx.Err()
	}
	w.TTL = (min(max(w.TTL, 0), table.MaxTTL) + time.Second - 1).Truncate(time.Second)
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
	table.Write
	ctx       context.Context
	submitted time.Time
	// reruns counts the transactions with this write that had no effect.
	reruns int
	done   chan struct{}
	result table.Result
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

func (p *pendingWrite) finish(result table.Result, err error) {
	if result.Applied && p.Applied != nil {
		p.Applied()
	}
	p.result, p.err = result, err
	close(p.done)
}

func failAll(writes []*pendingWrite, err error) {
	for _, w := range writes {
		w.finish(table.Result{}, err)
	}
}

func (s *Store) wait(w *pendingWrite) (table.Result, error) {
	select {
	case <-w.done:
		return w.result, w.err
	case <-w.ctx.Done():
		s.queue.withdraw(w)
		return table.Result{}, w.ctx.Err()
	}
}

func (p *pendingWrite) checkGuard(read map[string]*table.Row, current *table.Row) error {
	if p.Guard.Check == nil {
		return nil
	}
	var rows []table.Row
	for _, key := range p.Guard.Keys {
		if row := read[key]; row != nil {
			rows = append(rows, *row)
		}
	}
	return p.Guard.Check(rows, current)
}

func (p *pendingWrite) matches(row *table.Row) bool {
	if p.When != nil && !p.When(row) {
		return false
	}
	if row == nil {
		return !p.Delete && p.Expect <= table.Absent
	}
	return p.Expect == table.AnyRevision || p.Expect == row.Revision
}
