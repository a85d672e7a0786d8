package transfer

import (
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdfile"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ExportOptions configure Export.
type ExportOptions struct {
	// Prefix selects the keys. It starts and ends with a slash. Within a tenant that has own keys, they are written as its clients name them.
	Prefix string
	// To, if it is set, replaces Prefix in each key.
	To string
	// Tenant, unless it is nil, is one that must have no key outside Prefix.
	Tenant *engine.Inspection
	// At is the time to read at, or zero for now.
	At time.Time
	// Gzip compresses the snapshot.
	Gzip bool
	// Verify makes Export read the file back before it takes its name.
	Verify   bool
	Progress progress.Reporter
}

// ErrNothingToExport refuses to write an empty backup, which would quietly replace a good one.
var ErrNothingToExport = errors.New("there are no objects")

// ExportResult describes a finished export.
type ExportResult struct {
	Contents
	// Time is when the database had these contents, on Spanner's clock.
	Time time.Time `json:"time"`
	// EtcdRevision is the revision at which an etcd restored from the file starts.
	EtcdRevision revision.Revision `json:"etcdRevision,string"`
	FileBytes    int64             `json:"fileBytes"`
	// Oversized are the keys of the objects that an etcd with default flags could not write again.
	Oversized []string `json:"oversized,omitempty"`
	// LeftOut are the prefixes on which an import or a drop was unfinished.
	LeftOut []string `json:"leftOut,omitempty"`
}

// Export writes the objects under a prefix and their tenants' settings, as they were at one
// moment, to a file in etcd's snapshot format. The file appears, or replaces the one at path,
// only when it is complete. The database is only read, at low priority.
func Export(ctx context.Context, database *engine.Engine, path string, options ExportOptions) (ExportResult, error) {
	if err := checkReplaceable(path); err != nil {
		return ExportResult{}, fmt.Errorf("cannot write %s: %w", path, err)
	}
	return export(ctx, database, filepath.Dir(path), options, func(write func(io.Writer) error, contents Contents) error {
		var check func(string) error
		if options.Verify {
			check = func(written string) error { return checkWritten(ctx, written, contents, options) }
		}
		if err := replaceFile(path, write, check); err != nil {
			return fmt.Errorf("cannot write %s: %w", path, err)
		}
		return nil
	})
}

// ExportTo is Export to a stream, which gets nothing until the whole snapshot has been built in TMPDIR.
func ExportTo(ctx context.Context, database *engine.Engine, out io.Writer, options ExportOptions) (ExportResult, error) {
	return export(ctx, database, "", options, func(write func(io.Writer) error, _ Contents) error { return write(out) })
}

// delivery puts a snapshot with some contents where it belongs.
type delivery func(write func(io.Writer) error, contents Contents) error

// inspectAt looks at a prefix at a time, or now if that is zero.
func inspectAt(ctx context.Context, database *engine.Engine, prefix string, at time.Time) (*engine.Inspection, error) {
	now, err := database.Inspect(ctx, prefix)
	if err != nil {
		return nil, err
	}
	return now.At(ctx, at)
}

func export(ctx context.Context, database *engine.Engine, scratch string, options ExportOptions, deliver delivery) (ExportResult, error) {
	ctx = table.AtLowPriority(ctx)
	target, err := inspectAt(ctx, database, options.Prefix, options.At)
	if err != nil {
		return ExportResult{}, err
	}
	if err := checkNothingLeftOut(ctx, options.Tenant, options.Prefix); err != nil {
		return ExportResult{}, err
	}
	result := ExportResult{Time: target.Now()}
	total, err := target.Present.Count(ctx, table.Prefix(options.Prefix))
	for _, work := range target.Unfinished() {
		// The objects of an import are still in its source, and those of a drop are meant to go.
		if work.State != engine.Importing && work.State != engine.Dropping {
			return ExportResult{}, fmt.Errorf("the export would not be whole: %w", work.Unfinished())
		}
		count, countErr := target.Present.Count(ctx, table.Prefix(work.Prefix))
		total, err = total-count, cmp.Or(err, countErr)
		result.LeftOut = append(result.LeftOut, work.Prefix)
	}
	switch {
	case err != nil:
		return ExportResult{}, err
	case total <= 0 && result.LeftOut != nil:
		return ExportResult{}, fmt.Errorf("%w that are whole to export: %w", ErrNothingToExport, target.Unfinished()[0].Unfinished())
	case total == 0 && target.Record().State == engine.Dropped:
		return ExportResult{}, fmt.Errorf("%w to export: %w", ErrNothingToExport, target.Record().Closed())
	case total == 0:
		return ExportResult{}, fmt.Errorf("%w under %s to export; check --database, --prefix and --at", ErrNothingToExport, options.Prefix)
	}
	file, err := etcdfile.NewWriter(scratch)
	if err != nil {
		return ExportResult{}, fmt.Errorf("cannot create a temporary file: %w", err)
	}
	defer file.Close()

	options.Progress.Begin("exporting", total)
	err = result.addRows(ctx, file, target, options)
	if errors.Is(err, table.ErrHistoryGone) {
		return ExportResult{}, fmt.Errorf("the export's time left Spanner's version retention midway; raise version_retention_period, or choose a later --at: %w", err)
	}
	if err != nil {
		return ExportResult{}, err
	}

	// Clients know revisions up to the present, whatever time was read. etcd
	// accepts a watch from just below its compacted revision, hence the gap.
	now, err := database.Inspect(ctx, options.Prefix)
	if err != nil {
		return ExportResult{}, err
	}
	result.EtcdRevision = (now.ReadAt + 1).Last() + 1
	err = deliver(func(out io.Writer) error {
		counted := &meteredWriter{ctx: ctx, out: out}
		defer func() { result.FileBytes = counted.bytes }()
		if !options.Gzip {
			return file.Finish(int64(result.EtcdRevision), counted)
		}
		compressor := gzip.NewWriter(counted)
		if err := file.Finish(int64(result.EtcdRevision), compressor); err != nil {
			return err
		}
		return compressor.Close()
	}, result.Contents)
	return result, err
}

func checkNothingLeftOut(ctx context.Context, tenant *engine.Inspection, prefix string) error {
	if tenant == nil {
		return nil
	}
	for _, keys := range table.Prefix(tenant.Prefix).Without(table.Prefix(prefix)) {
		other, err := tenant.Present.First(ctx, keys)
		if err != nil {
			return err
		}
		if other != nil {
			return fmt.Errorf("--to renames only the apiservers' keys, and the tenant has others, such as %q; leave out --to, or add --prefix %s to take those alone",
				other.Key, tenant.Keyspace().Named(prefix))
		}
	}
	return nil
}

// TenantNames returns the name of each tenant at a time, or now if that is zero. Any first segment of a
// key counts, as a tenant needs no record. other is a key that no tenant could have, or "".
func TenantNames(ctx context.Context, database *engine.Engine, at time.Time) (names []string, other string, err error) {
	all, err := inspectAt(ctx, database, "/", at)
	if err != nil {
		return nil, "", err
	}
	return clusters.TenantNames(ctx, all)
}

// timeLeft returns the TTL that a row had left when it was inspected, or zero if it has none.
func timeLeft(row table.Row, inspected *engine.Inspection) time.Duration {
	if row.TTL == 0 {
		return 0
	}
	return max(row.Deadline().Sub(inspected.ReadAt), time.Second)
}

func (r *ExportResult) addRows(ctx context.Context, file *etcdfile.Writer, target *engine.Inspection, options ExportOptions) error {
	named := target.Keyspace().Named(target.Prefix)
	keys := selection{from: target.Prefix, to: cmp.Or(options.To, named), moved: options.To != "" && options.To != named}
	file.SetManifest(encodeManifest(target, keys))
	found := newTally()
	for row, err := range target.Present.All(ctx) {
		if err != nil {
			return err
		}
		if slices.ContainsFunc(r.LeftOut, func(prefix string) bool { return strings.HasPrefix(row.Key, prefix) }) {
			continue
		}
		if err := keys.checkPortable(row); err != nil {
			return err
		}
		row.Key, row.TTL = keys.rename(row.Key), timeLeft(row, target)
		if table.EtcdRequestBytes(row.Key, row.Value) > table.EtcdMaxRequestBytes {
			r.Oversized = append(r.Oversized, row.Key)
		}
		found.add(row.Key, row.Value)
		options.Progress.Advance(1)
		if err := file.Add(row, int64(row.Revision)); err != nil {
			return err
		}
	}
	r.Contents = found.contents()
	return nil
}
