// Package history reads what a database contained earlier, and how it changed since.
//
// A server reads in windows (window.go): short periods that fit in memory.
// The feed catches up in them, and watches that start in the past share them
// (replay.go). A command reads a Past, which may be far larger than memory. Both
// prove that no commit is missing, and fill the gaps (coverage.go).
//
// Row versions answer while Spanner keeps them. The change stream reaches further
// back: a key's state at a revision is the old value of its first change above
// that revision, or else its current row.
package history

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// expiryMargin keeps an earliest time usable while the user types it.
const expiryMargin = time.Minute

// OutOfReachError refuses a time of which the database keeps no record.
type OutOfReachError struct{ Asked, Earliest time.Time }

func (e *OutOfReachError) Error() string {
	return fmt.Sprintf("the database has no history from %s; the earliest usable time is %s",
		e.Asked.Format(time.RFC3339), e.Earliest.Format(time.RFC3339Nano))
}

// Past is the past of some keys, up to the moment at which it was opened. It shows no other key, and no earlier revision than it was given.
type Past struct {
	// Present is the objects at that moment.
	Present *kv.Snapshot
	// OnProgress hears, at most once a second, how much of a period of the change stream has been read.
	OnProgress func(read, total time.Duration)

	store    *kv.Store
	heads    *kv.Heads
	keys     table.Range
	earliest revision.Revision
}

// Until returns the history of keys, from a revision or else the database's origin, up to a read of the heads.
func Until(store *kv.Store, heads *kv.Heads, keys table.Range, earliest revision.Revision) *Past {
	return &Past{
		Present: store.SnapshotOf(heads).Within(keys), OnProgress: func(_, _ time.Duration) {},
		store: store, heads: heads, keys: keys, earliest: max(earliest, heads.Origin),
	}
}

// Earliest returns the revision at which the history begins.
func (p *Past) Earliest() revision.Revision { return p.earliest }

// Now returns where the history ends, on Spanner's clock.
func (p *Past) Now() time.Time { return p.heads.ReadAt.Time() }

// check refuses a revision outside the history.
func (p *Past) check(ctx context.Context, rev revision.Revision, readable source) error {
	switch {
	case p.heads.Origin == 0:
		return errors.New("the database has no history, as no apiserver or import has written to it")
	case rev.CheckNotAfter(p.heads.ReadAt.Last()) != nil:
		return fmt.Errorf("%s is in the future: by Spanner's clock it is %s", rev.Timestamp().Time().Format(time.RFC3339), p.Now().Format(time.RFC3339))
	case rev < p.earliest:
		return p.outOfReach(ctx, rev, readable)
	}
	return nil
}

// source returns an error that isGone accepts if it cannot be read at a time.
type source func(ctx context.Context, at revision.Timestamp) error

func (p *Past) versions(ctx context.Context, at revision.Timestamp) error {
	_, err := p.store.HeadsAt(table.AtLowPriority(ctx), at)
	return err
}

func (p *Past) stream(ctx context.Context, at revision.Timestamp) error {
	return p.store.Client().Changes(table.AtLowPriority(ctx), table.StreamQuery{Start: at, End: at}, func(table.Record) error { return nil })
}

func (p *Past) versionsOrStream(ctx context.Context, at revision.Timestamp) error {
	if err := p.versions(ctx, at); !isGone(err) {
		return err
	}
	return p.stream(ctx, at)
}

func isGone(err error) bool {
	return errors.Is(err, table.ErrHistoryGone) || errors.Is(err, table.ErrPartitionGone)
}

// Reach returns the earliest time from which the changes can be read, or zero if nothing has been written.
func (p *Past) Reach(ctx context.Context) (time.Time, error) {
	if p.heads.Origin == 0 {
		return time.Time{}, nil
	}
	return p.earliestUsable(ctx, p.stream)
}

func (p *Past) outOfReach(ctx context.Context, asked revision.Revision, readable source) error {
	usable, err := p.earliestUsable(ctx, readable)
	if err != nil {
		return err
	}
	return &OutOfReachError{Asked: asked.Timestamp().Time(), Earliest: usable}
}

// earliestUsable asks Spanner. The retention periods do not tell it: one may have just been raised, or the stream created again.
func (p *Past) earliestUsable(ctx context.Context, readable source) (time.Time, error) {
	origin := p.earliest.Timestamp()
	gone, earliest := origin, p.heads.ReadAt
	for at := origin; at == origin || earliest.Sub(gone) > time.Second; at = max(gone+(earliest-gone)/2, origin+1) {
		switch err := readable(ctx, at); {
		case err == nil:
			earliest = at
		case isGone(err):
			gone = at
		default:
			return time.Time{}, err
		}
	}
	if earliest == origin {
		return origin.Time(), nil
	}
	return min(earliest.Add(expiryMargin), p.heads.ReadAt).Time().Truncate(time.Second), nil
}
