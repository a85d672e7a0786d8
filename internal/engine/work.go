package engine

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/table"
)

// ErrTakenOver is wrapped by the error of every call of a Work that has been superseded.
var ErrTakenOver = errors.New("another command has taken over")

// Work is an import, a drop or its undoing. Its Cluster is the prefix and the work's ledger.
//
// Invariant: each of its writes is guarded by the record's owner. So once another
// command has claimed the prefix, not even a commit that is in flight has any effect.
type Work struct {
	*Cluster
	record Record
	// before is what the claim replaced.
	before Record
}

// Claim begins work on the prefix, or takes over that which the inspection saw. It fails with ErrTakenOver
// if the prefix has changed hands since. saved is nil unless an import's file describes the prefix.
func (i *Inspection) Claim(ctx context.Context, work State, notes Notes, saved *Saved) (*Work, error) {
	if err := i.OtherWork(); err != nil {
		return nil, err
	}
	seen := i.Record()
	claimed, err := next(seen, begin{work: work, owner: rand.Text(), notes: notes, saved: saved})
	if err != nil {
		return nil, err
	}
	claim := claimed.replacing()
	claim.Expect = table.AnyRevision
	claim.Guard = seen.inSameHands()
	result, err := i.engine.write(ctx, claim)
	if err != nil {
		return nil, err
	}
	w := &Work{record: claimed.storedAt(result.Revision), before: seen}
	w.Cluster = i.guardedBy(w.owns)
	w.private = append(tenantRows(seen.TenantName()), w.Ledger(), table.Prefix(table.RecordPrefix))

	// Of two commands that claim overlapping prefixes at once, at least one sees the other here.
	now, err := i.engine.Inspect(ctx, i.Prefix)
	if err != nil {
		return nil, err
	}
	if err := now.OtherWork(); err != nil {
		return nil, errors.Join(err, w.Withdraw(ctx))
	}
	return w, nil
}

// inSameHands is not a condition on the row's revision, as a running follower rewrites its notes all the time.
func (r Record) inSameHands() table.Guard {
	return table.Guard{Keys: []string{table.RecordPrefix + r.Prefix}, Check: func(rows []table.Row, _ *table.Row) error {
		now := recordsOf(rows, r.keys()).at(r.Prefix)
		// A replica that starts to await the cluster takes nothing over.
		onlyAwaited := now.AwaitedAt == now.written && now.State == r.State && now.Began == r.Began
		if now.written == r.written || now.Owner != "" && now.Owner == r.Owner || onlyAwaited {
			return nil
		}
		return superseded(now)
	}}
}

func (w *Work) owns(above records) error {
	if now := above.at(w.prefix); now.Owner != w.record.Owner {
		return superseded(now)
	}
	return nil
}

func superseded(now Record) error {
	outcome := map[State]string{
		Importing: "is importing into it or aborting that", Dropping: "is dropping it", Restoring: "is undoing its drop",
		Serving: "has opened it to apiservers", Dropped: "has dropped it", Vacant: "has ended the work",
	}[now.State]
	return fmt.Errorf("%w %s, and %s, so this one writes nothing more", ErrTakenOver, now.Prefix, cmp.Or(outcome, "has changed its record"))
}

// GetAll returns those of the prefix's keys that exist now, in order.
func (w *Work) GetAll(ctx context.Context, keys []string) ([]table.Row, error) {
	storable := slices.DeleteFunc(keys, func(key string) bool { return len(key) > table.MaxKeyBytes || !strings.HasPrefix(key, w.prefix) })
	return w.engine.store.RowsAt(ctx, 0, storable, "import")
}

// Ledger returns the rows in which the work may note what it has written. They are deleted when it ends.
func (w *Work) Ledger() table.Range { return table.Prefix(table.LedgerKeyPrefix + w.prefix + "\n") }

// NewBatch returns an empty batch of the work's writes.
func (w *Work) NewBatch() *Batch { return &Batch{cluster: w.Cluster} }

// Save replaces the notes. No earlier write of the work takes effect after it, not even one whose outcome was unknown.
func (w *Work) Save(ctx context.Context, notes Notes) error {
	return w.store(ctx, saveNotes{notes: notes})
}

func (w *Work) store(ctx context.Context, e event) error {
	after, err := next(w.record, e)
	if err != nil {
		return err
	}
	write := after.replacing()
	write.Expect = table.AnyRevision
	_, err = w.Write(ctx, write)
	return err
}

// Affected is a prefix whose record an import may change, other than the one that it has claimed.
type Affected struct {
	// Seen is its record when the import was planned.
	Seen Record
	// Filled means that the import writes keys there.
	Filled bool
	// Saved is nil unless the import's file describes the prefix.
	Saved *Saved
}

// Finish ends work that is whole. An import or an undo opens the prefix to clients, at no revision from before.
// The affected records are stored first, so that no tenant is served without its settings.
func (w *Work) Finish(ctx context.Context, affected ...Affected) error {
	return w.FinishMove(ctx, Moved{}, affected...)
}

// FinishMove is Finish for a cutover. The write that ends the import is the switch.
func (w *Work) FinishMove(ctx context.Context, moved Moved, affected ...Affected) error {
	if w.record.State == Dropping {
		if err := w.deleteTenantRows(ctx); err != nil {
			return err
		}
	}
	if err := w.storeAffected(ctx, affected); err != nil {
		return err
	}
	if w.record.State != Importing {
		return w.end(ctx, finish{})
	}
	now, err := w.engine.Inspect(ctx, w.prefix)
	if err != nil {
		return err
	}
	around, err := now.Around(ctx)
	if err != nil {
		return err
	}
	return w.end(ctx, finish{oneCluster: around == w.prefix, moved: moved})
}

func (w *Work) storeAffected(ctx context.Context, affected []Affected) error {
	batch := w.NewBatch()
	for _, other := range affected {
		after, err := next(other.Seen, importedAlong{filled: other.Filled, saved: other.Saved})
		if err != nil {
			return err
		}
		if after.sameAs(other.Seen) {
			continue
		}
		if err := batch.Add(ctx, after.replacing(), after.checkStored); err != nil {
			return err
		}
	}
	return batch.Flush(ctx)
}

// Abort ends an import that has deleted its rows.
func (w *Work) Abort(ctx context.Context) error { return w.end(ctx, abort{}) }

// Withdraw takes back a claim that began the work, before it has written an object. One that took over stays.
func (w *Work) Withdraw(ctx context.Context) error {
	if w.before.Unfinished() != nil {
		return nil
	}
	return w.end(context.WithoutCancel(ctx), withdraw{before: w.before})
}

// end replaces the record first, so that a crash leaves work that can be resumed, with its ledger.
// The ledger is read only afterwards, as clients may be waiting, and its size follows the cluster's.
func (w *Work) end(ctx context.Context, e event) error {
	ledger, err := w.Snapshot(ctx, w.Ledger(), 0)
	if err != nil {
		return err
	}
	if err := w.store(ctx, e); err != nil {
		return err
	}
	// No later command would delete these pages.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	var deletes []table.Write
	for page, err := range ledger.All(ctx) {
		if err != nil {
			return err
		}
		deletes = append(deletes, table.Write{Key: page.Key, Expect: page.Revision, Delete: true, Replaces: len(page.Value)})
	}
	_, err = w.engine.store.WriteAll(ctx, deletes)
	return err
}
