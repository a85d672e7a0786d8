package transfer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ExportOptions configure Export.
type ExportOptions struct {
	// Prefix selects the keys. It starts and ends with a slash.
	Prefix string
	// At is the time to read at, or zero for now.
	At       time.Time
	Progress Progress
}

// ExportResult describes a finished export.
type ExportResult struct {
	Contents
	// Time is when the database held these contents, on Spanner's clock.
	Time time.Time `json:"time"`
	// EtcdRevision is the revision at which an etcd restored from the file starts.
	EtcdRevision revision.Revision `json:"etcdRevision,string"`
	FileBytes    int64             `json:"fileBytes"`
}

// Export writes the objects under a prefix, as they were at one moment, to a
// file in etcd's snapshot format. The file appears, or replaces the one at path,
// only when it is complete. The database is only read, at low priority.
func Export(ctx context.Context, store *kv.Store, path string, options ExportOptions) (ExportResult, error) {
	ctx = table.AtLowPriority(ctx)
	database, err := snapshotToExport(ctx, store, options)
	if err != nil {
		return ExportResult{}, err
	}
	keys := table.Prefix(options.Prefix)
	total, err := database.Count(ctx, keys)
	if err != nil {
		return ExportResult{}, err
	}
	if total == 0 {
		// An empty backup would quietly replace a good one.
		return ExportResult{}, fmt.Errorf("there are no objects under %s to export; check --database, --prefix and --at", options.Prefix)
	}
	file, err := createSnapshot(path)
	if err != nil {
		return ExportResult{}, fmt.Errorf("cannot write %s: %w", path, err)
	}
	defer file.discard()

	options.Progress.Begin("exporting", total)
	found := newTally()
	err = database.Each(ctx, keys, func(row table.Row) error {
		entry := Entry{Key: row.Key, Value: row.Value}
		if row.TTL > 0 {
			entry.TTL = max(row.Deadline().Sub(database.Timestamp()), time.Second)
		}
		found.add(row.Key, row.Value)
		options.Progress.Advance(1)
		return file.add(entry, int64(row.Revision))
	})
	if errors.Is(err, table.ErrHistoryGone) {
		return ExportResult{}, fmt.Errorf("the export's time left Spanner's version retention midway; raise version_retention_period, or choose a later --at: %w", err)
	}
	if err != nil {
		return ExportResult{}, err
	}

	// Clients hold revisions up to the present, whatever time was read. etcd
	// accepts a watch from just below its compacted revision, hence the gap.
	now, err := store.Heads(ctx)
	if err != nil {
		return ExportResult{}, err
	}
	result := ExportResult{Contents: found.contents(), Time: database.Timestamp().Time(), EtcdRevision: (now.ReadAt + 1).Last() + 1}
	if result.FileBytes, err = file.finish(int64(result.EtcdRevision)); err != nil {
		return ExportResult{}, fmt.Errorf("cannot write %s: %w", path, err)
	}
	return result, nil
}

func snapshotToExport(ctx context.Context, store *kv.Store, options ExportOptions) (database *kv.Snapshot, err error) {
	if options.At.IsZero() {
		database, err = store.Latest(ctx)
	} else {
		database, err = store.AtTime(ctx, revision.FromTime(options.At))
	}
	at := options.At.UTC().Format(time.RFC3339)
	if future := (*kv.FutureRevisionError)(nil); errors.As(err, &future) {
		return nil, fmt.Errorf("%s is in the future, by Spanner's clock", at)
	}
	if errors.Is(err, table.ErrHistoryGone) {
		return nil, fmt.Errorf("the database has no versions from %s: that is before its version retention, or before it was set up; choose a later --at", at)
	}
	if err != nil {
		return nil, err
	}
	state, err := store.HeadsAt(ctx, database.Timestamp())
	if err != nil {
		return nil, err
	}
	if state.Importing(options.Prefix) {
		return nil, fmt.Errorf("an import into %s is unfinished at the time to export, so the objects are incomplete", MarkerOf(state).Prefix)
	}
	return database, nil
}
