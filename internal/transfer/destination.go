package transfer

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// refusalError is a failure that running again would not mend.
type refusalError struct{ error }

func (e refusalError) Unwrap() error { return e.error }

// unfinished says how to go on after work has failed. Whatever went wrong, being superseded is the cause to give.
func unfinished(ctx context.Context, work *engine.Work, err error, advice string) error {
	if err == nil {
		return nil
	}
	if _, superseded := present(ctx, work); errors.Is(superseded, engine.ErrTakenOver) {
		return superseded
	}
	return fmt.Errorf("%w; %s", err, advice)
}

// destination is a prefix that an import has claimed. All of the import's writes go through it.
//
// Invariant: it replaces or deletes only a row that is in the ledger, and only at
// the revision at which it saw that.
type destination struct {
	*engine.Work
	notes engine.Notes
	// follow is nil unless the source is followed. Every change up to it has been flushed.
	follow *checkpoint
	ledger *ledger
	batch  *engine.Batch
	// opened precedes every write of this run.
	opened revision.Timestamp
	// written counts the objects that this run has written.
	written int64
}

// claimDestination begins an import, or takes over the one that target shows.
func claimDestination(ctx context.Context, target *engine.Inspection, notes engine.Notes, follow *checkpoint, saved *engine.Saved) (d *destination, err error) {
	d = &destination{notes: notes, follow: follow}
	if d.Work, err = target.Claim(ctx, engine.Importing, d.encodedNotes(), saved); err != nil {
		return nil, err
	}
	return d, d.open(ctx)
}

// open starts from the stored ledger, with nothing staged.
func (d *destination) open(ctx context.Context) error {
	pages, err := d.Snapshot(ctx, d.Ledger(), 0)
	if err != nil {
		return err
	}
	d.opened, d.batch = pages.Timestamp(), d.NewBatch()
	d.ledger, err = readLedger(ctx, d.Work, pages)
	d.batch.Before = d.ledger.store
	return err
}

func (d *destination) encodedNotes() engine.Notes {
	notes := d.notes
	notes.Follow = nil
	if d.follow != nil {
		notes.Follow, _ = json.Marshal(d.follow) // It has only numbers, text and bytes.
	}
	return notes
}

func (d *destination) save(ctx context.Context) error { return d.Save(ctx, d.encodedNotes()) }

// reopen follows a failure, after which a write may still be on its way. Saving fences it.
func (d *destination) reopen(ctx context.Context) error {
	if err := d.save(ctx); err != nil {
		return err
	}
	return d.open(ctx)
}

// adoptUnlisted writes the ledger of an import that the first release began without one. That release began
// only on an empty prefix, so every row is the import's, unless the prefix is part of a cluster whose servers may have run.
func (d *destination) adoptUnlisted(ctx context.Context, target *engine.Inspection) error {
	if !d.notes.NoLedger {
		return nil
	}
	if around, err := target.Around(ctx); err != nil || around != "" && around != target.Prefix {
		return err
	}
	for row, err := range target.Present.All(ctx) {
		if err != nil {
			return err
		}
		d.ledger.add(&row)
	}
	return d.ledger.store(ctx)
}

// stage makes a key's row equal to entry, by the next flush. Either is nil if the key is not there.
func (d *destination) stage(ctx context.Context, entry, row *table.Row, reporter progress.Reporter) error {
	others := row != nil && !d.ledger.owns(row)
	// An own row with a TTL is written again, so that it counts from now.
	current := isCopy(entry, row) && (others || entry.TTL == 0)
	switch {
	case current, entry == nil && (others || row == nil):
		reporter.Advance(1)
		return nil
	case others:
		return refusalError{fmt.Errorf("something else wrote %q, which differs from the source's and is never overwritten; "+
			"stop whatever serves the prefix, and delete the key with `spannerstore rm` if the source's should win", row.Key)}
	}
	write := table.Write{Delete: true}
	if entry != nil {
		write = table.Write{Key: entry.Key, Value: entry.Value, TTL: entry.TTL}
		d.ledger.add(entry)
	}
	if row != nil {
		write.Key, write.Expect, write.Replaces = row.Key, row.Revision, len(row.Value)
	}
	return d.batch.Add(ctx, write, func(result table.Result) error {
		if err := d.settle(ctx, write, result); err != nil {
			return err
		}
		if row != nil && (write.Delete || !bytes.Equal(write.Value, row.Value)) {
			d.ledger.forget(row)
		}
		reporter.Advance(1)
		return nil
	})
}

func (d *destination) settle(ctx context.Context, write table.Write, result table.Result) (err error) {
	// The row has just expired.
	if !write.Delete && !result.Applied && result.Current == nil {
		write.Expect = table.Absent
		result, err = d.Write(ctx, write)
	}
	switch {
	case err != nil, write.Delete:
		// Whatever a delete met instead is not the import's to delete.
		return err
	case result.Applied:
		d.written++
	case !bytes.Equal(result.Current.Value, write.Value):
		return fmt.Errorf("something else wrote %q during the import, and it was left as it is", write.Key)
	}
	return nil
}

// synchronize makes the import's rows within keys equal to source. It keeps no cursor: what
// is already there shows how far an earlier run came.
func (d *destination) synchronize(ctx context.Context, keys table.Range, source entries, reporter progress.Reporter) error {
	now, err := d.Snapshot(ctx, keys, 0)
	if err != nil {
		return err
	}
	for pair, err := range table.Join(source, now.All(ctx)) {
		if err == nil {
			err = d.stage(ctx, pair.Left, pair.Right, reporter)
		}
		if err != nil {
			return err
		}
	}
	return d.batch.Flush(ctx)
}

// verification is what has been read back so far: the source's objects, and the keys that something else added.
type verification struct {
	*tally
	kept Kept
}

func newVerification() *verification { return &verification{tally: newTally()} }

// verify reads back the rows of a snapshot, and adds them to found.
func (d *destination) verify(ctx context.Context, stored engine.Snapshot, source entries, found *verification, reporter progress.Reporter) error {
	elapsed := stored.Timestamp().Sub(d.opened)
	err := found.compare(source, stored.All(ctx), reporter, func(entry, row *table.Row) bool {
		if entry != nil {
			return entry.TTL > 0 && entry.TTL <= elapsed
		}
		found.kept.add(row.Key)
		return !d.ledger.owns(row)
	})
	if err != nil {
		return fmt.Errorf("verification failed: %w", err)
	}
	return nil
}

// copy writes source, and reads it back.
func (d *destination) copy(ctx context.Context, source entries, objects int64, reporter progress.Reporter) (Contents, Kept, error) {
	reporter.Begin("writing", objects)
	if err := d.batch.Expect(ctx, objects); err != nil {
		return Contents{}, Kept{}, err
	}
	if err := d.synchronize(ctx, d.keys(), source, reporter); err != nil {
		return Contents{}, Kept{}, err
	}
	reporter.Begin("verifying", objects)
	return d.verifyAll(ctx, source, reporter)
}

func (d *destination) verifyAll(ctx context.Context, source entries, reporter progress.Reporter) (Contents, Kept, error) {
	now, err := present(ctx, d.Work)
	if err != nil {
		return Contents{}, Kept{}, err
	}
	found := newVerification()
	err = d.verify(ctx, now, source, found, reporter)
	return found.contents(), found.kept, err
}

func (d *destination) keys() table.Range { return table.Prefix(d.Prefix()) }

// unfinished says how to go on after a failure.
func (d *destination) unfinished(ctx context.Context, err error) error {
	return unfinished(ctx, d.Work, err, "the import is unfinished: run it again to resume, or remove it with "+engine.AbortCommand(d.Prefix()))
}

// Kept counts the rows under an import's prefix that it left alone, as they are not its own.
type Kept struct {
	Objects int64  `json:"objects"`
	First   string `json:"first"`
}

func (k *Kept) add(key string) {
	k.Objects++
	if k.Objects == 1 {
		k.First = key
	}
}

// present returns a work's rows as they are now, unless another command has taken over.
func present(ctx context.Context, work *engine.Work) (engine.Snapshot, error) {
	return work.Snapshot(ctx, table.Prefix(work.Prefix()), 0)
}
