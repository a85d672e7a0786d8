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

// commit runs one transaction: a read of the batch's rows and a lane, then a
// commit that advances the lane by one. It finishes every write but those that it
// returns, which it certainly did not apply.
func (s *Store) commit(ctx context.Context, taken *batch) (again []*pendingWrite) {
	started, lane := time.Now(), s.lanes.take(s.LastHeads())
	transaction, rows, err := s.begin(ctx, taken, lane)
	if err != nil {
		s.lanes.release(lane, false)
		return s.rerun(ctx, taken.writes, err)
	}
	winners, rest := s.decide(taken.writes, rows)
	if len(winners) == 0 {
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
	if commit.At, err = transaction.Commit(bounded, s.mutations(commit, winners)); err != nil {
		observer.Committed(lane, nil)
		s.lanes.release(lane, false)
		if errors.Is(err, table.ErrAborted) {
			return s.rerun(ctx, append(winners, rest...), err)
		}
		// Even an error that reads like a refusal may answer the client's own
		// retry of a commit that succeeded. Running the batch again would then
		// report the writes as conflicts with themselves.
		s.metrics.UnknownOutcomes.Inc()
		s.log.Failure(err, "The outcome of a Spanner commit is unknown")
		failAll(winners, fmt.Errorf("%w: %w", ErrUnknownOutcome, err))
		return rest
	}
	taken.line.transaction.observe(time.Since(started))
	s.metrics.CommitSeconds.Observe(time.Since(started).Seconds())
	s.metrics.CommitWrites.Observe(float64(len(winners)))

	results := apply(commit, winners, rows)
	observer.Committed(lane, commit)
	s.lanes.release(lane, true)
	for slot, w := range winners {
		w.finish(results[slot], nil)
	}
	// Racing writers learn of their conflict now, without a transaction each.
	for _, w := range rest {
		if w.matches(rows[w.Key]) {
			again = append(again, w)
		} else {
			s.refuse(w, rows[w.Key])
		}
	}
	return again
}

// begin leaves a copy that loses the race unfinished. Its read locks are optimistic, so it holds nothing.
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
	if s.queue.limit > 1 {
		b, err = hedge(ctx, &taken.line.opening, open)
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
			w.finish(Result{}, fmt.Errorf("reading before the write: %w", cause))
			continue
		}
		w.reruns++
		again, reruns = append(again, w), max(reruns, w.reruns)
	}
	pause.For(ctx, s.lanes.pause(reruns, longest))
	return again
}

// decide finishes the writes that conflict with rows. The winners are the first
// of the others for each key, as far as they fit in one commit.
func (s *Store) decide(writes []*pendingWrite, rows map[string]*table.Row) (winners, rest []*pendingWrite) {
	won, weight := make(map[string]bool, len(writes)), 0
	for _, w := range writes {
		row := rows[w.Key]
		w.Replaces = 0
		if row != nil {
			w.Replaces = len(row.Value)
		}
		switch refusal := w.Guard.check(rows, row); {
		case slices.ContainsFunc(w.Guard.Keys, func(key string) bool { return won[key] }):
			// Its guard is about to change.
			rest = append(rest, w)
		case refusal != nil:
			w.finish(Result{}, refusal)
		case !won[w.Key] && !w.matches(row):
			s.refuse(w, row)
		case won[w.Key]:
			// Writes to one key take a commit each, and others should not wait for those.
			s.queue.noteConflict(w.Key)
			fallthrough
		case len(winners) > 0 && weight+w.weight() > w.batchBytes():
			rest = append(rest, w)
		default:
			won[w.Key] = true
			winners = append(winners, w)
			weight += w.weight()
		}
	}
	return winners, rest
}

func (s *Store) refuse(w *pendingWrite, current *table.Row) {
	if current != nil {
		s.queue.noteConflict(w.Key)
	}
	w.finish(Result{Current: current}, nil)
}

func (s *Store) mutations(commit *table.Commit, winners []*pendingWrite) []table.Mutation {
	now := s.Now()
	mutations := make([]table.Mutation, 0, len(winners)+1)
	keys := make([]string, len(winners))
	for slot, w := range winners {
		keys[slot] = w.Key
		mutations = append(mutations, table.Mutation{
			Key: w.Key, Delete: w.Delete, Value: w.Value, Position: revision.Position(commit.Lane, slot),
			TTL: w.TTL, ExpiryHint: now.Add(w.TTL),
		})
	}
	return append(mutations, table.Mutation{
		Key:      table.LaneKey(commit.Lane),
		Value:    table.EncodeNumber(commit.Sequence),
		Position: revision.Position(commit.Lane, len(winners)-1),
		Manifest: table.EncodeManifest(keys),
	})
}

// apply records the winners' changes in commit, brings rows up to date, and returns the winners' results.
func apply(commit *table.Commit, winners []*pendingWrite, rows map[string]*table.Row) []Result {
	results := make([]Result, len(winners))
	commit.Changes = make([]table.Change, len(winners))
	for slot, w := range winners {
		rev, was := revision.New(commit.At, commit.Lane, slot), rows[w.Key]
		delete(rows, w.Key)
		if !w.Delete {
			rows[w.Key] = &table.Row{Key: w.Key, Value: w.Value, Revision: rev, TTL: w.TTL}
		}
		commit.Changes[slot] = changeBetween(w.Key, rev, was, rows[w.Key])
		results[slot] = Result{Applied: true, Revision: rev}
		if w.KeepPrevious {
			results[slot].Previous = was
		}
	}
	return results
}
