package engine

import (
	"context"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Inspection is an operator's look at a prefix at one moment, whatever its state.
// Its history begins where the prefix's present life did.
type Inspection struct {
	*history.Past
	Prefix string

	engine  *Engine
	records records
}

// Inspect looks at a prefix now. It writes nothing.
func (e *Engine) Inspect(ctx context.Context, prefix string) (*Inspection, error) {
	heads, err := e.store.Heads(ctx, rowsAbout(prefix)...)
	if err != nil {
		return nil, err
	}
	return e.inspection(prefix, heads), nil
}

// At looks at the same prefix at an earlier time, within version retention.
func (i *Inspection) At(ctx context.Context, at time.Time) (*Inspection, error) {
	if at.After(i.Now()) {
		return nil, fmt.Errorf("%s is in the future, by Spanner's clock", at.UTC().Format(time.RFC3339))
	}
	// Zero would mean now.
	heads, err := i.engine.store.HeadsAt(ctx, max(revision.FromTime(at), 1), rowsAbout(i.Prefix)...)
	if err != nil {
		return nil, err
	}
	return i.engine.inspection(i.Prefix, heads), nil
}

// Within returns the same look at a longer prefix.
func (i *Inspection) Within(prefix string) *Inspection { return i.engine.inspection(prefix, i.Heads) }

func (e *Engine) inspection(prefix string, heads *kv.Heads) *Inspection {
	i := &Inspection{Past: history.Until(e.store, heads), Prefix: prefix, engine: e, records: recordsOf(heads.Beside, heads, table.Prefix(prefix))}
	i.Present = i.Present.Within(table.Prefix(prefix))
	for _, r := range i.records.above(prefix) {
		i.Earliest = max(i.Earliest, r.Began)
	}
	return i
}

// Record returns that of the prefix itself, which is vacant if there is none.
func (i *Inspection) Record() Record { return i.records.at(i.Prefix) }

// Records returns all that overlap the prefix, in order.
func (i *Inspection) Records() []Record { return i.records }

// Above returns those of Records that cover the whole prefix, the widest first.
func (i *Inspection) Above() []Record { return i.records.above(i.Prefix) }

// Unfinished returns those of Records that wait for a command.
func (i *Inspection) Unfinished() []Record {
	return i.records.where(func(r Record) bool { return r.Unfinished() != nil })
}

// Measure returns the number of rows in keys, and their bytes now. Spanner reads them all, at low priority.
func (i *Inspection) Measure(ctx context.Context, keys table.Range) (objects, bytes int64, err error) {
	if objects, err = i.Present.Count(ctx, keys); err != nil {
		return 0, 0, err
	}
	bytes, err = i.engine.store.Client().Size(ctx, keys.Within(table.Prefix(i.Prefix)))
	return objects, bytes, err
}

// holder returns a hold on the prefix whose calls are judged by allowed alone.
func (i *Inspection) holder(allowed func(records) error) *Cluster {
	return &Cluster{engine: i.engine, prefix: i.Prefix, about: rowsAbout(i.Prefix), mayRead: allowed, mayWrite: allowed}
}

// Remove deletes one row, in any state of its cluster, unless it has changed since it was read.
func (i *Inspection) Remove(ctx context.Context, row *table.Row) (kv.Result, error) {
	if err := maintain.PrepareToWrite(ctx, i.engine.store); err != nil {
		return kv.Result{}, err
	}
	return i.holder(func(records) error { return nil }).Write(ctx, kv.Write{Key: row.Key, Expect: row.Revision, Delete: true})
}
