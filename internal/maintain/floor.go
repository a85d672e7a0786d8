package maintain

import (
	"context"
	"errors"
	"regexp"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// pulseInterval is well within the shortest version retention, one hour.
const pulseInterval = 10 * time.Minute

// PrepareToWrite makes the commit that must precede serving, so that the current revision
// is one that Spanner can still read. If the last one no longer is, or the rows
// came from another database, it resets: clients may hold revisions that never
// led to this data.
func PrepareToWrite(ctx context.Context, store *kv.Store) error {
	state, err := store.Heads(ctx)
	if err != nil {
		return err
	}
	if state.Origin != 0 {
		if err := resetIfHistoryIsBroken(ctx, store, state); err != nil {
			return err
		}
	}
	first := kv.Write{Key: table.PulseKey, Expect: kv.AnyRevision}
	if state.Origin == 0 || !sameDatabase(state.OriginDatabase, store.Database()) {
		first = kv.Write{Key: table.OriginKey, Expect: state.Origin, Value: []byte(store.Database())}
	}
	// A conflict means that another server has just made the same commit.
	_, err = store.Write(ctx, first)
	return err
}

var projectOf = regexp.MustCompile(`^projects/((\d+)|[^/]+)(/.*)$`)

// sameDatabase takes a project's number to stand for any ID, as nothing here can
// tell. A restore into another project still shows: the last revision cannot be read there.
func sameDatabase(a, b string) bool {
	const project, number, rest = 1, 2, 3
	x, y := projectOf.FindStringSubmatch(a), projectOf.FindStringSubmatch(b)
	if x == nil || y == nil {
		return a == b
	}
	return x[rest] == y[rest] && (x[project] == y[project] || (x[number] == "") != (y[number] == ""))
}

func resetIfHistoryIsBroken(ctx context.Context, store *kv.Store, state *kv.Heads) error {
	reason := "the data was restored from " + state.OriginDatabase
	if sameDatabase(state.OriginDatabase, store.Database()) {
		if _, err := store.HeadsAt(ctx, state.Lanes.LastChange().Timestamp()); !errors.Is(err, table.ErrHistoryGone) {
			return err
		}
		reason = "the last revision is older than the versions that Spanner keeps"
	}
	_, err := Reset(ctx, store, reason)
	return err
}

// Reset raises the floor to a fresh commit, whose revision it returns. Every
// watch on every server ends with 410, so that clients list again.
func Reset(ctx context.Context, store *kv.Store, reason string) (revision.Revision, error) {
	store.Log().Info("Making every client list again", "reason", reason)
	result, err := store.Write(ctx, kv.Write{Key: table.ResetKey, Expect: kv.AnyRevision, Value: []byte(reason)})
	return result.Revision, err
}

// Compact raises the floor to rev. It never lowers it, and deletes nothing.
func Compact(ctx context.Context, store *kv.Store, rev revision.Revision) error {
	for {
		state, err := store.Heads(ctx)
		if err != nil || state.Floor >= rev {
			return err
		}
		// The compaction's own commit makes the next number a past one.
		if err := rev.CheckNotAfter(state.Revision + 1); err != nil {
			return err
		}
		if err := writeFloor(ctx, store, state, rev); err != nil {
			return err
		}
	}
}

func writeFloor(ctx context.Context, store *kv.Store, seen *kv.Heads, floor revision.Revision) error {
	_, err := store.Write(ctx, kv.Write{Key: table.FloorKey, Expect: seen.LastCompaction, Value: table.EncodeNumber(int64(floor))})
	return err
}

// advanceFloor makes the commit that is due by the last read of the heads, if any. A
// compaction raises the floor to the previous compaction's own revision, so one
// to two intervals of history stay, however many servers call this. An interval
// of zero turns compaction off.
func advanceFloor(ctx context.Context, store *kv.Store, compactionInterval time.Duration) error {
	state := store.LastHeads()
	var err error
	switch {
	case state.Origin == 0:
		// The database has been dropped and created again.
		err = PrepareToWrite(ctx, store)
	case compactionInterval > 0 && state.ReadAt.Sub(max(state.LastCompaction, state.Origin).Timestamp()) >= compactionInterval:
		err = writeFloor(ctx, store, state, max(state.Floor, state.LastCompaction, state.Origin))
	case state.ReadAt.Sub(state.Lanes.LastChange().Timestamp()) >= pulseInterval:
		_, err = store.Write(ctx, kv.Write{Key: table.PulseKey, Expect: kv.AnyRevision})
	}
	return err
}
