package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Inspection is an operator's look at a prefix at one moment, whatever its state. It shows
// no key outside the prefix, and its history begins where the prefix's present life did.
type Inspection struct {
	*history.Past
	Revisions
	Prefix string

	engine  *Engine
	heads   *kv.Heads
	records records
}

// Inspect looks at a prefix now. It writes nothing.
func (e *Engine) Inspect(ctx context.Context, prefix string) (*Inspection, error) {
	heads, err := e.store.Heads(ctx, recordRows(prefix)...)
	if err != nil {
		return nil, err
	}
	return e.inspection(prefix, heads), nil
}

// At looks at the same prefix at an earlier time, within version retention. The zero time is now.
// It refuses an earlier life, whose keys may have been somebody else's.
func (i *Inspection) At(ctx context.Context, at time.Time) (*Inspection, error) {
	if at.IsZero() {
		return i, nil
	}
	shown := at.UTC().Format(time.RFC3339)
	if at.After(i.Now()) {
		return nil, fmt.Errorf("%s is in the future, by Spanner's clock", shown)
	}
	// Zero would mean now.
	heads, err := i.engine.store.HeadsAt(ctx, max(revision.FromTime(at), 1), recordRows(i.Prefix)...)
	if errors.Is(err, table.ErrHistoryGone) {
		return nil, fmt.Errorf("the database has no versions from %s: that is before its version retention, or before it was set up; choose a later --at", shown)
	}
	if err != nil {
		return nil, err
	}
	for _, r := range i.above() {
		if heads.Revision < r.Began {
			return nil, fmt.Errorf("that time is before %s was last imported or given to somebody else; the earliest --at is %d", r.Prefix, r.Began)
		}
	}
	return i.engine.inspection(i.Prefix, heads), nil
}

// Within returns the same look at a longer prefix.
func (i *Inspection) Within(prefix string) *Inspection { return i.engine.inspection(prefix, i.heads) }

func (e *Engine) inspection(prefix string, heads *kv.Heads) *Inspection {
	i := &Inspection{Revisions: revisionsOf(heads), Prefix: prefix, engine: e, heads: heads, records: recordsOf(heads.Rows, table.Prefix(prefix))}
	var began revision.Revision
	for _, r := range i.above() {
		began = max(began, r.Began)
	}
	i.Past = history.Until(e.store, heads, table.Prefix(prefix), began)
	return i
}

// Record returns that of the prefix itself, which is vacant if there is none.
func (i *Inspection) Record() Record { return i.records.at(i.Prefix) }

// Records returns all that overlap the prefix, in order.
func (i *Inspection) Records() []Record { return i.records }

// above returns the records that cover the whole prefix, the widest first.
func (i *Inspection) above() records { return i.records.above(i.Prefix) }

// Closed returns the widest record that keeps clients away from the whole prefix, or nil.
func (i *Inspection) Closed() *Record {
	for _, r := range i.above() {
		if r.Closed() != nil {
			return &r
		}
	}
	return nil
}

// Moved returns the etcd from which a cutover has brought the keys that are served under the prefix, or zero.
func (i *Inspection) Moved() Moved {
	if i.Closed() != nil {
		return Moved{}
	}
	var last Record
	for _, r := range i.above() {
		if r.Began > last.Began {
			last = r
		}
	}
	return last.Moved
}

// OtherWork returns the error of unfinished work that overlaps the prefix, and is not on the prefix itself.
func (i *Inspection) OtherWork() error { return i.records.except(i.Prefix).refusal(Record.Unfinished) }

// Keyspace is that of the tenant within which the prefix lies, if there is one.
func (i *Inspection) Keyspace() table.Keyspace {
	for _, r := range i.above() {
		if r.OwnKeys {
			return r.keyspace()
		}
	}
	return ""
}

// Unfinished returns those of Records that wait for a command.
func (i *Inspection) Unfinished() []Record {
	return i.records.where(func(r Record) bool { return r.Unfinished() != nil })
}

// Size returns the bytes that the prefix's rows in keys have now. Spanner reads them all, at low priority.
func (i *Inspection) Size(ctx context.Context, keys table.Range) (int64, error) {
	return i.engine.store.Client().Size(ctx, keys.Within(table.Prefix(i.Prefix)))
}

// Expiring returns up to limit of the prefix's rows that are due to expire, or nearly so. It reads at low priority.
func (i *Inspection) Expiring(ctx context.Context, limit int) ([]table.Row, error) {
	rows, _, err := i.engine.store.ExpiredBy(ctx, i.ReadAt, limit)
	return slices.DeleteFunc(rows, func(row table.Row) bool { return !strings.HasPrefix(row.Key, i.Prefix) }), err
}

// guardedBy returns the prefix for a command, whose calls are judged by rule alone.
func (i *Inspection) guardedBy(rule func(records) error) *Cluster {
	return &Cluster{engine: i.engine, prefix: i.Prefix, withHeads: recordRows(i.Prefix), commandRule: rule}
}

// Remove deletes one row, in any state of its cluster, unless it has changed since it was read.
func (i *Inspection) Remove(ctx context.Context, row *table.Row) (table.Result, error) {
	if !table.Prefix(i.Prefix).Contains(row.Key) {
		return table.Result{}, ErrOutside
	}
	return i.engine.write(ctx, table.Write{Key: row.Key, Expect: row.Revision, Delete: true})
}
