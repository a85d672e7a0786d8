package kv

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	longestAbortPause   = 16 * time.Millisecond
	longestFailurePause = time.Second
	rollbackTimeout     = time.Second
)

// The committer takes a write through four steps.
//
//  1. Wait (queue.go, line.go). The write joins a line, in which flows take turns. No timer
//     runs: a batch is whatever arrived while the line's last transaction was in flight.
//  2. Read (begin). A transaction opens by reading the batch's rows, their guards' rows
//     and one lane. Its locks are optimistic, so nothing waits for this process.
//  3. Decide (plan). Each write is refused by those rows, chosen, or postponed to a later
//     batch. A refusal fails no other write.
//  4. Commit. The chosen writes go to Spanner with the lane, raised by one. Spanner aborts
//     the commit if a row that was read has changed. The observer hears of it before any caller does.
//
// Invariant: a write goes back to step 1 only if it certainly had no effect: it was postponed,
// the read failed, or Spanner aborted. So no write is applied twice, or conflicts with itself.

// commit takes a batch through steps 2 to 4. It finishes every write but those that it returns.
func (s *Store) commit(ctx context.Context, b *batch) (again []*pendingWrite) {
	started, lane := time.Now(), s.lanes.take(s.LastHeads())
	transaction, rows, err := s.begin(ctx, b, lane)
	if err != nil {
		s.lanes.release(lane, false)
		if errors.Is(err, errLocked) {
			failAll(b.writes, err)
			return nil
		}
		return s.rerun(ctx, b.writes, err)
	}
	p := &plan{rows: rows, changed: make(map[string]bool, len(b.keys)), noteConflict: s.queue.noteConflict}
	for _, w := range b.writes {
		p.decide(w)
	}
	if len(p.chosen) == 0 {
		// The callers have their answers, and may close the store at once. On the
		// emulator a transaction left open would block other writers and DDL.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackTimeout)
		defer cancel()
		transaction.Rollback(ctx)
		s.lanes.release(lane, true)
		return nil
	}

	bounded, cancel := context.WithTimeout(ctx, rpcTimeout)
	defer cancel()
	commit := &table.Commit{Lane: lane, Sequence: sequenceOf(rows[table.LaneKey(lane)]) + 1}
	observer := *s.observer.Load()
	observer.Committing(lane, commit.Sequence)
	commit.At, err = transaction.Commit(bounded, s.mutations(commit, p.chosen))
	if err != nil {
		observer.Committed(lane, nil)
		s.lanes.release(lane, false)
		if errors.Is(err, table.ErrAborted) {
			return s.rerun(ctx, append(p.chosen, p.postponed...), err)
		}
		// Even an error that reads like a refusal may answer the client's own
		// retry of a commit that succeeded. Running the batch again would then
		// report the writes as conflicts with themselves.
		s.metrics.UnknownOutcomes.Inc()
		s.log.Failure(err, "The outcome of a Spanner commit is unknown")
		failAll(p.chosen, fmt.Errorf("%w: %w", table.ErrUnknownOutcome, err))
		return p.postponed
	}
	b.line.transaction.observe(time.Since(started))
	s.metrics.CommitSeconds.Observe(time.Since(started).Seconds())
	s.metrics.CommitWrites.Observe(float64(len(p.chosen)))

	results := p.apply(commit)
	observer.Committed(lane, commit)
	s.lanes.release(lane, true)
	for slot, w := range p.chosen {
		w.finish(results[slot], nil)
	}
	// Postponed writes that have lost a race learn of their conflict now, without a transaction each.
	return slices.DeleteFunc(p.postponed, func(w *pendingWrite) bool { return p.refuseIfForbidden(w) || p.refuseIfConflicting(w) })
}

// begin is hedged, except on the emulator. The copy that loses stays unfinished, but holds no lock.
func (s *Store) begin(ctx context.Context, taken *batch, lane int) (table.Transaction, map[string]*table.Row, error) {
	type begun struct {
		transaction table.Transaction
		rows        []table.Row
	}
	keys := append([]string{table.LaneKey(lane)}, taken.keysToRead()...)
	open := func(ctx context.Context, _ *call) (b begun, err error) {
		b.transaction, b.rows, err = s.client.Begin(ctx, keys)
		return b, err
	}
	var b begun
	var err error
	if s.parallel {
		ctx, stop := s.untilHang(ctx, 2*taken.line.opening.overdueAfter())
		defer stop()
		if b, err = hedge(ctx, &taken.line.opening, open); err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
	} else {
		ctx, cancel := context.WithTimeout(ctx, rpcTimeout)
		defer cancel()
		b, err = open(ctx, nil)
	}
	return b.transaction, byKey(b.rows), err
}

// rerun pauses after a transaction that had no effect, and returns the writes to
// try again. Those that have met only failures for rpcTimeout get the cause instead.
func (s *Store) rerun(ctx context.Context, writes []*pendingWrite, cause error) (again []*pendingWrite) {
	aborted, longest := errors.Is(cause, table.ErrAborted), longestFailurePause
	if aborted {
		s.metrics.Aborts.Inc()
		longest = longestAbortPause
	} else if ctx.Err() == nil {
		s.metrics.FailedBegins.Inc()
		s.log.Failure(cause, "A Spanner transaction could not begin, and will be tried again")
	}
	reruns := 0
	for _, w := range writes {
		if !aborted && w.reruns > 0 && time.Since(w.submitted) > rpcTimeout {
			w.finish(table.Result{}, fmt.Errorf("reading before the write: %w", cause))
			continue
		}
		w.reruns++
		again, reruns = append(again, w), max(reruns, w.reruns)
	}
	pause.For(ctx, s.lanes.pause(reruns, longest))
	return again
}

// plan is what one transaction does with its batch.
type plan struct {
	// rows are those that the transaction read.
	rows         map[string]*table.Row
	noteConflict func(key string)

	// chosen writes are in slot order. changed has their keys, and bytes their size.
	chosen, postponed []*pendingWrite
	changed           map[string]bool
	bytes             int
}

// decide refuses, postpones or chooses a write. It is postponed if a chosen write changes a row that it depends on.
func (p *plan) decide(w *pendingWrite) {
	row := p.rows[w.Key]
	w.Replaces = 0
	if row != nil {
		w.Replaces = len(row.Value)
	}
	if slices.ContainsFunc(w.Guard.Keys, func(key string) bool { return p.changed[key] }) {
		p.postponed = append(p.postponed, w)
		return
	}
	if p.refuseIfForbidden(w) {
		return
	}
	if p.changed[w.Key] {
		// Writes to one key take a commit each, and others should not wait for those.
		p.noteConflict(w.Key)
		p.postponed = append(p.postponed, w)
		return
	}
	if p.refuseIfConflicting(w) {
		return
	}
	if !w.fitsAfter(p.bytes) {
		// The old values are larger than the queue knew.
		p.postponed = append(p.postponed, w)
		return
	}
	p.chosen = append(p.chosen, w)
	p.changed[w.Key] = true
	p.bytes += w.commitBytes()
}

// refuseIfForbidden finishes a write that its guard refuses, and reports whether it did. It comes first, as a conflict shows the row.
func (p *plan) refuseIfForbidden(w *pendingWrite) bool {
	err := w.checkGuard(p.rows, p.rows[w.Key])
	if err != nil {
		w.finish(table.Result{}, err)
	}
	return err != nil
}

// refuseIfConflicting finishes a write whose row is not as it expects, and reports whether it did.
func (p *plan) refuseIfConflicting(w *pendingWrite) bool {
	row := p.rows[w.Key]
	if w.matches(row) {
		return false
	}
	if row != nil {
		p.noteConflict(w.Key)
	}
	w.finish(table.Result{Current: row}, nil)
	return true
}

func (s *Store) mutations(commit *table.Commit, chosen []*pendingWrite) []table.Mutation {
	now := s.Now()
	mutations := make([]table.Mutation, 0, len(chosen)+1)
	keys := make([]string, len(chosen))
	for slot, w := range chosen {
		keys[slot] = w.Key
		mutations = append(mutations, table.Mutation{
			Key: w.Key, Delete: w.Delete, Value: w.Value, Position: revision.Position(commit.Lane, slot),
			TTL: w.TTL, ExpiryHint: now.Add(w.TTL),
		})
	}
	return append(mutations, table.Mutation{
		Key:      table.LaneKey(commit.Lane),
		Value:    table.EncodeNumber(commit.Sequence),
		Position: revision.Position(commit.Lane, len(chosen)-1),
		Manifest: table.EncodeManifest(keys),
	})
}

// apply records the chosen writes' changes in commit, brings the rows up to date, and returns those writes' results.
func (p *plan) apply(commit *table.Commit) []table.Result {
	results := make([]table.Result, len(p.chosen))
	commit.Changes = make([]table.Change, len(p.chosen))
	for slot, w := range p.chosen {
		rev, was := revision.New(commit.At, commit.Lane, slot), p.rows[w.Key]
		delete(p.rows, w.Key)
		if !w.Delete {
			p.rows[w.Key] = &table.Row{Key: w.Key, Value: w.Value, Revision: rev, TTL: w.TTL}
		}
		commit.Changes[slot] = changeBetween(w.Key, rev, was, p.rows[w.Key])
		results[slot] = table.Result{Applied: true, Revision: rev}
		if w.KeepPrevious {
			results[slot].Previous = was
		}
	}
	return results
}
