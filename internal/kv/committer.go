package kv

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// committer runs one transaction at a time: a read of the batch's rows and its
// lane, then a commit that advances the lane by one.
type committer struct {
	store       *Store
	backlogOnly bool
	lane        int
	// aborts counts aborts in a row, and contended those of them that came at the
	// commit, where a smaller batch has a better chance.
	aborts, contended int
}

func (c *committer) run(ctx context.Context) {
	for {
		limit := max(revision.Slots>>max(c.contended-1, 0), 1)
		taken, ok := c.store.queue.take(limit, c.backlogOnly)
		if !ok {
			return
		}
		if c.lane == noLane || c.aborts > 0 {
			c.lane = c.store.lanes.move(c.lane, c.store.LastHeads())
		}
		again, aborted := c.attempt(ctx, taken)
		c.store.queue.release(taken, again)
		if !aborted {
			c.aborts, c.contended = 0, 0
			continue
		}
		c.aborts++
		c.store.metrics.Aborts.Inc()
		time.Sleep(c.store.lanes.pause(c.aborts))
	}
}

// attempt finishes every write but those that it returns, which it certainly did not apply.
func (c *committer) attempt(ctx context.Context, taken batch) (again []*pendingWrite, aborted bool) {
	ctx, cancel := context.WithTimeout(ctx, rpcTimeout)
	defer cancel()
	started := time.Now()
	laneKey := table.LaneKey(c.lane)
	transaction, read, err := c.store.client.Begin(ctx, append([]string{laneKey}, taken.keys...))
	if errors.Is(err, table.ErrAborted) {
		return taken.writes, true
	}
	if err != nil {
		failAll(taken.writes, fmt.Errorf("reading before the write: %w", err))
		return nil, false
	}
	rows := make(map[string]*table.Row, len(read))
	for i := range read {
		rows[read[i].Key] = &read[i]
	}
	winners, followers := decide(taken.writes, rows)
	if len(winners) == 0 {
		transaction.Rollback(ctx)
		return nil, false
	}
	commit := &table.Commit{Lane: c.lane, Sequence: 1}
	if lane := rows[laneKey]; lane != nil {
		commit.Sequence += table.DecodeNumber(lane.Value)
	}

	observer := *c.store.observer.Load()
	observer.Committing(c.lane, commit.Sequence)
	commit.At, err = transaction.Commit(ctx, c.mutations(commit.Sequence, winners))
	if err != nil {
		observer.Committed(c.lane, nil)
		if errors.Is(err, table.ErrAborted) {
			c.contended++
			return append(winners, followers...), true
		}
		// Even an error that reads like a refusal may answer the client's own
		// retry of a commit that succeeded. Running the batch again would then
		// report the writes as conflicts with themselves.
		c.store.metrics.UnknownOutcomes.Inc()
		klog.ErrorS(err, "The outcome of a Spanner commit is unknown", "database", c.store.database, "writes", len(winners))
		failAll(winners, fmt.Errorf("%w: %w", ErrUnknownOutcome, err))
		return followers, false
	}
	c.store.metrics.CommitSeconds.Observe(time.Since(started).Seconds())
	c.store.metrics.CommitWrites.Observe(float64(len(winners)))

	apply(commit, winners, rows)
	observer.Committed(c.lane, commit)
	for slot, w := range winners {
		w.finish(Result{Applied: true, Revision: revision.New(commit.At, c.lane, slot)}, nil)
	}
	// Racing writers learn of their conflict now, without a transaction each.
	for _, w := range followers {
		if w.matches(rows[w.Key]) {
			again = append(again, w)
		} else {
			w.finish(Result{Current: rows[w.Key]}, nil)
		}
	}
	return again, false
}

// decide finishes the writes that conflict with rows. Of the rest, the first for
// each key is a winner, and the others follow it.
func decide(writes []*pendingWrite, rows map[string]*table.Row) (winners, followers []*pendingWrite) {
	won := make(map[string]bool, len(writes))
	for _, w := range writes {
		switch {
		case won[w.Key]:
			followers = append(followers, w)
		case w.matches(rows[w.Key]):
			won[w.Key] = true
			winners = append(winners, w)
		default:
			w.finish(Result{Current: rows[w.Key]}, nil)
		}
	}
	return winners, followers
}

func (c *committer) mutations(sequence int64, winners []*pendingWrite) []table.Mutation {
	now := c.store.Now()
	mutations := make([]table.Mutation, 0, len(winners)+1)
	keys := make([]string, len(winners))
	for slot, w := range winners {
		keys[slot] = w.Key
		mutations = append(mutations, table.Mutation{
			Key: w.Key, Delete: w.Delete, Value: w.Value, Position: revision.Position(c.lane, slot),
			TTL: w.TTL, ExpiryHint: now.Add(w.TTL),
		})
	}
	return append(mutations, table.Mutation{
		Key:      table.LaneKey(c.lane),
		Value:    table.EncodeNumber(sequence),
		Position: revision.Position(c.lane, len(winners)-1),
		Manifest: table.EncodeManifest(keys),
	})
}

// apply records the winners' changes in commit, and brings rows up to date.
func apply(commit *table.Commit, winners []*pendingWrite, rows map[string]*table.Row) {
	commit.Changes = make([]table.Change, len(winners))
	for slot, w := range winners {
		change := table.Change{Key: w.Key, Kind: table.Created, Revision: revision.New(commit.At, commit.Lane, slot)}
		if before := rows[w.Key]; before != nil {
			change.Kind, change.Previous = table.Updated, before.Value
		}
		if w.Delete {
			change.Kind = table.Deleted
			delete(rows, w.Key)
		} else {
			change.Value = w.Value
			rows[w.Key] = &table.Row{Key: w.Key, Value: w.Value, Revision: change.Revision, TTL: w.TTL}
		}
		commit.Changes[slot] = change
	}
}
