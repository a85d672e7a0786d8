package transfer

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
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
	At time.Time
	// Gzip compresses the snapshot.
	Gzip     bool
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
	// Oversized are the keys of the objects that an etcd with default flags could not write again.
	Oversized []string `json:"oversized,omitempty"`
}

const (
	// etcdRequestBytes is the default of etcd's --max-request-bytes.
	etcdRequestBytes = 3 << 19
	// An apiserver's update names its key three times, beside this much else at most.
	etcdRequestOverhead = 128
)

// Export writes the objects under a prefix, as they were at one moment, to a
// file in etcd's snapshot format. The file appears, or replaces the one at path,
// only when it is complete. The database is only read, at low priority.
func Export(ctx context.Context, store *kv.Store, path string, options ExportOptions) (ExportResult, error) {
	if err := checkReplaceable(path); err != nil {
		return ExportResult{}, fmt.Errorf("cannot write %s: %w", path, err)
	}
	return export(ctx, store, filepath.Dir(path), options, func(write func(io.Writer) error) error {
		if err := replaceFile(path, write); err != nil {
			return fmt.Errorf("cannot write %s: %w", path, err)
		}
		return nil
	})
}

// ExportTo is Export to a stream, which gets nothing until the whole snapshot has been built in TMPDIR.
func ExportTo(ctx context.Context, store *kv.Store, out io.Writer, options ExportOptions) (ExportResult, error) {
	return export(ctx, store, "", options, func(write func(io.Writer) error) error { return write(out) })
}

func export(ctx context.Context, store *kv.Store, scratch string, options ExportOptions, deliver func(write func(io.Writer) error) error) (ExportResult, error) {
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
	file, err := createSnapshot(scratch)
	if err != nil {
		return ExportResult{}, fmt.Errorf("cannot create a temporary file: %w", err)
	}
	defer file.discard()

	options.Progress.Begin("exporting", total)
	found := newTally()
	var oversized []string
	err = database.Each(ctx, keys, func(row table.Row) error {
		entry := Entry{Key: row.Key, Value: row.Value}
		if row.TTL > 0 {
			entry.TTL = max(row.Deadline().Sub(database.Timestamp()), time.Second)
		}
		if 3*len(row.Key)+len(row.Value)+etcdRequestOverhead > etcdRequestBytes {
			oversized = append(oversized, row.Key)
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
	result.Oversized = oversized
	err = deliver(func(out io.Writer) error {
		counted := &meteredWriter{ctx: ctx, out: out}
		defer func() { result.FileBytes = counted.bytes }()
		if !options.Gzip {
			return file.finish(int64(result.EtcdRevision), counted)
		}
		compressor := gzip.NewWriter(counted)
		if err := file.finish(int64(result.EtcdRevision), compressor); err != nil {
			return err
		}
		return compressor.Close()
	})
	return result, err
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
	if markers := MarkersOf(state, options.Prefix); len(markers) > 0 {
		marker := markers[0]
		work := "an import into"
		if marker.Dropping {
			work = "a drop of"
		}
		return nil, fmt.Errorf("%s %s is unfinished at the time to export, so the objects are incomplete; export other clusters one at a time, with --prefix", work, marker.Prefix)
	}
	return database, nil
}
