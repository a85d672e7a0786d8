// Package past reads what a database held earlier, and how it changed since.
//
// Row versions answer while Spanner keeps them. The change stream reaches further
// back: a key's state at a revision is the old value of its first change above
// that revision, or else its current row.
package past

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

// History is a database's past, up to the moment at which it was opened.
type History struct {
	// Present is the objects at that moment, and Heads the system rows.
	Present *kv.Snapshot
	Heads   *kv.Heads

	store     *kv.Store
	pageBytes int64
}

// Open returns the history up to now.
func Open(ctx context.Context, store *kv.Store) (*History, error) {
	present, err := store.Latest(ctx)
	if err != nil {
		return nil, err
	}
	heads, err := store.HeadsAt(ctx, present.Timestamp())
	return &History{Present: present, Heads: heads, store: store, pageBytes: pageBytes}, err
}

// Now returns where the history ends, on Spanner's clock.
func (h *History) Now() time.Time { return h.Heads.ReadAt.Time() }

// NotBeforeOrigin moves a revision from before the database existed to its beginning.
func (h *History) NotBeforeOrigin(rev revision.Revision) revision.Revision {
	return max(rev, h.Heads.Origin)
}

// check refuses a revision outside the database's life.
func (h *History) check(ctx context.Context, rev revision.Revision, sources ...source) error {
	switch {
	case h.Heads.Origin == 0:
		return errors.New("the database has no history, as no apiserver or import has written to it")
	case rev.Timestamp() > h.Heads.ReadAt:
		return fmt.Errorf("%s is in the future: by Spanner's clock it is %s", rev.Timestamp().Time().Format(time.RFC3339), h.Now().Format(time.RFC3339))
	case rev < h.Heads.Origin:
		return h.outOfReach(ctx, rev, sources...)
	}
	return nil
}

// source returns an error that isGone accepts if it cannot be read at a time.
type source func(ctx context.Context, at revision.Timestamp) error

func (h *History) versions(ctx context.Context, at revision.Timestamp) error {
	_, err := h.store.HeadsAt(ctx, at)
	return err
}

func (h *History) stream(ctx context.Context, at revision.Timestamp) error {
	return h.store.Client().Changes(ctx, table.StreamQuery{Start: at, End: at}, func(table.Record) error { return nil })
}

func isGone(err error) bool {
	return errors.Is(err, table.ErrHistoryGone) || errors.Is(err, table.ErrPartitionGone)
}

// outOfReach finds the earliest time by asking Spanner. The retention periods do
// not tell it: one may have just been raised, or the stream created again.
func (h *History) outOfReach(ctx context.Context, asked revision.Revision, sources ...source) error {
	origin, earliest := h.Heads.Origin.Timestamp(), h.Heads.ReadAt
	for _, readable := range sources {
		gone, kept := origin, h.Heads.ReadAt
		for at := origin; at == origin || kept.Sub(gone) > time.Second; at = max(gone+(kept-gone)/2, origin+1) {
			switch err := readable(ctx, at); {
			case err == nil:
				kept = at
			case isGone(err):
				gone = at
			default:
				return err
			}
		}
		earliest = min(earliest, kept)
	}
	usable := earliest.Time()
	if earliest != origin {
		usable = min(earliest.Add(expiryMargin), h.Heads.ReadAt).Time().Truncate(time.Second)
	}
	return &OutOfReachError{Asked: asked.Timestamp().Time(), Earliest: usable}
}
