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

// pulseInterval is how long the current revision may stand still. It is well within the shortest version retention, one hour.
const pulseInterval = 10 * time.Minute

// PrepareToWrite makes the commit that must precede serving, so that the current revision
// is one that Spanner can still read. If the last one is not, or the rows
// came from another database, it resets: clients may have revisions that never
// led to this data.
func PrepareToWrite(ctx context.Context, store *kv.Store) error {
	heads, err := store.Heads(ctx)
	if err != nil {
		return err
	}
	first := table.Write{Key: table.OriginKey, Expect: heads.Origin, Value: []byte(store.Database())}
	switch {
	case heads.Origin == 0:
		// A new database has no clients to tell.
	case sameDatabase(heads.OriginDatabase, store.Database()):
		first = table.Write{Key: table.PulseKey, Expect: table.AnyRevision}
		err = ResetIfLastRevisionExpired(ctx, store, heads)
	default:
		_, err = Reset(ctx, store, "the data was restored from "+heads.OriginDatabase)
	}
	if err != nil {
		return err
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

// ResetIfLastRevisionExpired resets if Spanner cannot read the current revision any more.
// That can be the only sign of a restore, and any commit would hide it.
func ResetIfLastRevisionExpired(ctx context.Context, store *kv.Store, heads *kv.Heads) error {
	if heads.Origin == 0 {
		return nil
	}
	_, err := store.HeadsAt(ctx, heads.Lanes.LastChange().Timestamp())
	if errors.Is(err, table.ErrHistoryGone) {
		_, err = Reset(ctx, store, "the last revision is older than the versions that Spanner keeps")
	}
	return err
}

// Reset raises the floor to a fresh commit, whose revision it returns. Every
// watch on every server ends with 410, so that clients list again.
func Reset(ctx context.Context, store *kv.Store, reason string) (revision.Revision, error) {
	store.Log().Info("Making every client list again", "reason", reason)
	result, err := store.Write(ctx, table.Write{Key: table.ResetKey, Expect: table.AnyRevision, Value: []byte(reason)})
	return result.Revision, err
}

// Compact raises the floor to rev. It never lowers it, and deletes nothing.
func Compact(ctx context.Context, store *kv.Store, rev revision.Revision) error {
	for {
		heads, err := store.Heads(ctx)
		if err != nil || heads.Floor >= rev {
			return err
		}
		// The compaction's own commit makes the next number a past one.
		if err := rev.CheckNotAfter(heads.Revision + 1); err != nil {
			return err
		}
		if err := writeFloor(ctx, store, heads, rev); err != nil {
			return err
		}
	}
}

func writeFloor(ctx context.Context, store *kv.Store, seen *kv.Heads, floor revision.Revision) error {
	_, err := store.Write(ctx, table.Write{Key: table.FloorKey, Expect: seen.LastCompaction, Value: table.EncodeNumber(int64(floor))})
	return err
}

// advanceFloor makes the commit that is due by the last read of the heads, if any. A
// compaction raises the floor to the previous compaction's own revision, so one
// to two intervals of history stay, however many servers call this. An interval
// of zero turns compaction off.
func advanceFloor(ctx context.Context, store *kv.Store, compactionInterval time.Duration) error {
	heads := store.LastHeads()
	var err error
	switch {
	case heads.Origin == 0:
		// The database has been dropped and created again.
		err = PrepareToWrite(ctx, store)
	case compactionInterval > 0 && heads.ReadAt.Sub(max(heads.LastCompaction, heads.Origin).Timestamp()) >= compactionInterval:
		err = writeFloor(ctx, store, heads, max(heads.Floor, heads.LastCompaction, heads.Origin))
	case heads.ReadAt.Sub(heads.Lanes.LastChange().Timestamp()) >= pulseInterval:
		_, err = store.Write(ctx, table.Write{Key: table.PulseKey, Expect: table.AnyRevision})
	}
	return err
}
