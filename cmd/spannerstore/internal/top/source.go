package top

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// mostBehind is the longest period that a view which goes on reads at once. In a flood it so measures a sample, and stays current.
const mostBehind = 10 * time.Second

// Source is a store's writes.
type Source interface {
	// Read visits those since the last call, in order, and returns the period that they were made in.
	Read(ctx context.Context, visit func(history.Change)) (time.Duration, error)
}

// Database is the Source of the keys under a prefix.
type Database struct {
	Engine *engine.Engine
	Prefix string
	// Since gives where the first Read begins.
	Since      func(now time.Time) revision.Revision
	OnProgress func(read, total time.Duration)

	readTo revision.Revision
}

// Read implements Source.
func (d *Database) Read(ctx context.Context, visit func(history.Change)) (time.Duration, error) {
	now, err := d.Engine.Inspect(ctx, d.Prefix)
	if err != nil || now.Earliest() == 0 {
		return 0, err
	}
	after := max(d.readTo, now.ReadAt.Add(-mostBehind).Last())
	if d.readTo == 0 {
		after, now.OnProgress = d.Since(now.Now()), d.OnProgress
	}
	after, d.readTo = max(after, now.Earliest()), now.ReadAt.Last()
	err = now.Changes(ctx, after, func(string) bool { return true }, func(write history.Change) error {
		visit(write)
		return ctx.Err()
	})
	return now.ReadAt.Sub(after.Timestamp()), err
}

// Etcd is the Source of a running etcd or kine. Its first Read begins where the reader was made.
type Etcd struct {
	Reader *etcdsource.Reader
	Prefix string
}

// Read implements Source. etcd keeps no times, so each write gets that of the call.
func (e *Etcd) Read(ctx context.Context, visit func(history.Change)) (time.Duration, error) {
	earlier := e.Reader
	now, err := earlier.Now(ctx)
	if err != nil {
		return 0, err
	}
	e.Reader = now
	err = now.ChangesAfter(ctx, e.Prefix, earlier.Revision(), func(event *mvccpb.Event) {
		write := table.Change{Key: string(event.Kv.Key), Kind: table.Updated, Revision: revision.FromTime(now.Seen()).Last(), Previous: event.PrevKv.GetValue(), Value: event.Kv.Value}
		switch {
		case event.Type == mvccpb.DELETE:
			write.Kind, write.Value = table.Deleted, nil
		case event.PrevKv == nil || event.Kv.CreateRevision == event.Kv.ModRevision:
			write.Kind = table.Created
		}
		visit(history.Change{Change: write})
	})
	// etcd compacts every few minutes, and now and then takes a part of a period. That period is then left out.
	if errors.Is(err, etcdsource.ErrCompacted) {
		return 0, nil
	}
	return now.Seen().Sub(earlier.Seen()), err
}
