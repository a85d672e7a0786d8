package engine

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ErrTakenOver is wrapped by the error of every call of a Work that has been superseded.
var ErrTakenOver = errors.New("another command has taken over")

// Work is an import or a drop. Its Cluster is the prefix and the work's ledger.
//
// Invariant: each of its writes is guarded by the record's owner. So once another
// command has claimed the prefix, not even a commit that is in flight has any effect.
type Work struct {
	*Cluster
	record Record
	// before is what the claim replaced.
	before Record
}

// Claim begins work on the prefix, or takes over that which the inspection saw. It
// fails with ErrTakenOver if the prefix has changed hands since.
func (i *Inspection) Claim(ctx context.Context, state State, notes Notes) (*Work, error) {
	if err := i.OtherWork(); err != nil {
		return nil, err
	}
	seen, store := i.Record(), i.engine.store
	w := &Work{record: seen, before: seen}
	if !seen.IsCluster() {
		// The settings were those of an earlier life.
		w.record.Tenant, w.record.Settings = false, Settings{}
	}
	w.record.State, w.record.Owner, w.record.Notes = state, rand.Text(), notes
	w.Cluster = i.holder(w.owns)
	w.private = append(tenantRows(strings.Trim(i.Prefix, "/")), w.Ledger(), table.Single(table.RecordPrefix+i.Prefix), table.Single(w.record.marker().Key))
	if err := maintain.PrepareToWrite(ctx, store); err != nil {
		return nil, err
	}
	claim := w.record.replacing()
	claim.Expect = kv.AnyRevision
	claim.Guard = seen.inSameHands()
	if _, err := store.Write(ctx, claim); err != nil {
		return nil, err
	}
	return w, w.keepOthersAway(ctx)
}

// inSameHands is not a condition on the row's revision, as a running follower rewrites its notes all the time.
func (r Record) inSameHands() kv.Guard {
	keys := []string{table.RecordPrefix + r.Prefix}
	if r.legacy != nil {
		keys = []string{r.legacy.row.Key, keys[0]}
	}
	return kv.Guard{Keys: keys, Check: func(rows []table.Row, _ *table.Row) error {
		now := recordsOf(rows, nil, r.keys()).at(r.Prefix)
		sameOwner := now.written == r.written || now.Owner != "" && now.Owner == r.Owner
		if !sameOwner || r.legacy != nil && rowOf(rows, r.legacy.row.Key) == nil {
			return superseded(now)
		}
		return nil
	}}
}

// OtherWork returns the error of unfinished work that overlaps the prefix, and is not on the prefix itself.
func (i *Inspection) OtherWork() error {
	return i.records.where(func(r Record) bool { return r.Prefix != i.Prefix }).unfinished()
}

func (w *Work) keepOthersAway(ctx context.Context) error {
	if _, err := w.Write(ctx, w.record.marker()); err != nil {
		return err
	}
	now, err := w.engine.Inspect(ctx, w.prefix)
	if err != nil {
		return err
	}
	// Of two that claim overlapping prefixes at once, at least one sees the other here.
	if err := now.OtherWork(); err != nil {
		return errors.Join(err, w.Withdraw(ctx))
	}
	old := now.Record().legacy
	if old == nil {
		return nil
	}
	// A command of an earlier release stops once its marker is gone.
	w.private = append(w.private, table.Single(old.row.Key))
	if _, err := w.Write(ctx, kv.Write{Key: old.row.Key, Expect: kv.AnyRevision, Delete: true}); err != nil {
		return err
	}
	pause.For(ctx, old.busyFor(now.Heads.ReadAt))
	return ctx.Err()
}

func (w *Work) owns(above records) error {
	if now := above.at(w.prefix); now.Owner != w.record.Owner {
		return superseded(now)
	}
	return nil
}

func superseded(now Record) error {
	outcome := map[State]string{
		Importing: "is importing into it or aborting that", Dropping: "is dropping it",
		Serving: "has opened it to apiservers", Dropped: "has dropped it", Vacant: "has ended the work",
	}[now.State]
	return fmt.Errorf("%w %s, and %s, so this one writes nothing more", ErrTakenOver, now.Prefix, outcome)
}

// Check returns an error that wraps ErrTakenOver if the work has been superseded.
func (w *Work) Check(ctx context.Context) error {
	_, _, err := w.look(ctx, table.Single(w.prefix))
	return err
}

// Present returns the prefix's rows as they are now.
func (w *Work) Present(ctx context.Context) (Snapshot, error) {
	return w.Snapshot(ctx, w.record.keys(), 0)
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
	next := w.record
	next.Notes = notes
	return w.store(ctx, next)
}

func (w *Work) store(ctx context.Context, r Record) error {
	write := r.replacing()
	write.Expect = kv.AnyRevision
	_, err := w.Write(ctx, write)
	return err
}

// FinishImport opens the prefix to clients, at no revision from before.
func (w *Work) FinishImport(ctx context.Context) error {
	if w.record.Tenant {
		return w.end(ctx, w.tenantsNextLife())
	}
	now, err := w.engine.Inspect(ctx, w.prefix)
	if err != nil {
		return err
	}
	around, err := now.Around(ctx)
	if err != nil {
		return err
	}
	next := Record{State: Serving, Began: beginsHere}
	if around != w.prefix {
		// The prefix may be a part of a cluster, or hold several. It is only their floor.
		next.State = Vacant
	}
	return w.end(ctx, next)
}

// FinishAbort ends an import that has deleted its rows, whose revisions no client will see.
func (w *Work) FinishAbort(ctx context.Context) error {
	if w.record.Tenant {
		return w.end(ctx, w.tenantsNextLife())
	}
	return w.end(ctx, Record{State: Vacant, Began: beginsHere})
}

func (w *Work) tenantsNextLife() Record {
	return Record{State: Serving, Began: beginsHere, Tenant: true, Settings: w.record.Settings}
}

// FinishDrop ends a drop that has deleted every object. What a tenant kept outside its prefix goes too.
func (w *Work) FinishDrop(ctx context.Context) error {
	for _, row := range tenantRows(strings.Trim(w.prefix, "/")) {
		if _, err := w.Write(ctx, kv.Write{Key: row.Start, Expect: kv.AnyRevision, Delete: true}); err != nil {
			return err
		}
	}
	return w.end(ctx, Record{State: Dropped, Began: w.record.Began, Tenant: w.record.Tenant, Settings: w.record.Settings})
}

// Withdraw takes back a claim that began the work, before it has written an object. One that took over stays.
func (w *Work) Withdraw(ctx context.Context) error {
	if w.before.Unfinished() != nil {
		return nil
	}
	return w.end(context.WithoutCancel(ctx), w.before)
}

// end replaces the record late, so that a crash leaves work that can be resumed, with its ledger.
func (w *Work) end(ctx context.Context, next Record) error {
	ledger, err := w.Snapshot(ctx, w.Ledger(), 0)
	if err != nil {
		return err
	}
	var deletes []kv.Write
	for page, err := range ledger.All(ctx) {
		if err != nil {
			return err
		}
		deletes = append(deletes, kv.Write{Key: page.Key, Expect: page.Revision, Delete: true, Replaces: len(page.Value)})
	}
	if _, err := w.Write(ctx, kv.Write{Key: w.record.marker().Key, Expect: kv.AnyRevision, Delete: true}); err != nil {
		return err
	}
	next.Prefix = w.prefix
	if err := w.store(ctx, next); err != nil {
		return err
	}
	_, err = w.engine.store.WriteAll(ctx, deletes)
	return err
}
