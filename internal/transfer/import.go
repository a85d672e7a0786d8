package transfer

import (
	"context"
	"errors"
	"fmt"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ImportOptions configure Import.
type ImportOptions struct {
	// Prefix selects the keys. It starts and ends with a slash.
	Prefix string
	// Restart lets this source replace an unfinished import of another.
	Restart  bool
	Progress Progress
}

// ImportResult describes a finished import.
type ImportResult struct {
	Contents
	// Written is below Objects if an earlier import had written some or all of them.
	Written int64 `json:"written"`
	// Revision is the database's revision at the end.
	Revision revision.Revision `json:"revision,string"`
}

// Import copies the keys under a prefix from source into a database that has
// none there, verifies them, and makes every client list again. It writes
// nothing until it has read the whole source once. After any failure, the same
// call resumes; until then no apiserver serves the prefix.
func Import(ctx context.Context, store *kv.Store, source Source, options ImportOptions) (ImportResult, error) {
	job := importJob{ImportOptions: options, store: store, source: source}
	var err error
	if job.contents, err = job.survey(ctx); err != nil {
		return ImportResult{}, err
	}
	state, err := store.Heads(ctx)
	if err != nil {
		return ImportResult{}, err
	}
	result := ImportResult{Contents: job.contents, Revision: state.Revision}
	marker := Marker{Prefix: options.Prefix, Checksum: job.contents.Checksum}
	if unfinished := MarkerOf(state); unfinished != nil {
		if err := job.checkResumable(unfinished); err != nil {
			return ImportResult{}, err
		}
		marker.Revision = unfinished.Revision
	} else if done, err := job.alreadyDone(ctx); done || err != nil {
		return result, err
	}
	if err := job.claim(ctx, &marker); err != nil {
		return ImportResult{}, err
	}
	options.Progress.Begin("writing", job.contents.Objects)
	result.Written, err = synchronize(ctx, store, &marker, source.Entries(ctx, options.Prefix), options.Progress)
	if err == nil {
		result.Revision, err = job.finish(ctx, &marker)
	}
	if err != nil && !errors.Is(err, errTakenOver) {
		err = fmt.Errorf("%w; the import is unfinished: run it again to resume, or remove it with `spannerstore import --abort`", err)
	}
	return result, err
}

type importJob struct {
	ImportOptions
	store    *kv.Store
	source   Source
	contents Contents
}

// survey reads the source through, to find whatever would stop the import halfway.
func (j *importJob) survey(ctx context.Context) (Contents, error) {
	j.Progress.Begin("checking", -1)
	found := newTally()
	for entry, err := range j.source.Entries(ctx, j.Prefix) {
		switch {
		case err != nil:
			return Contents{}, err
		case len(entry.Key) > table.MaxKeyBytes:
			return Contents{}, fmt.Errorf("cannot import %.200q...: %w; delete it from etcd first", entry.Key, kv.ErrKeyTooLong)
		case len(entry.Value) > table.MaxValueBytes:
			return Contents{}, fmt.Errorf("cannot import %q: %w; shrink or delete it in etcd first", entry.Key, kv.ErrValueTooLarge)
		}
		found.add(entry.Key, entry.Value)
		j.Progress.Advance(1)
	}
	if found.objects > 0 {
		return found.contents(), nil
	}
	for other, err := range j.source.Entries(ctx, "/") {
		if err != nil {
			return Contents{}, err
		}
		return Contents{}, fmt.Errorf("the source has no keys under %s, but has others, such as %q; check --prefix", j.Prefix, other.Key)
	}
	return Contents{}, errors.New("the source holds no Kubernetes keys")
}

func (j *importJob) checkResumable(unfinished *Marker) error {
	switch {
	case unfinished.Prefix != j.Prefix:
		return fmt.Errorf("an import of %s is unfinished; finish it with --prefix %[1]s, or remove it with `spannerstore import --abort`", unfinished.Prefix)
	case unfinished.Checksum != j.contents.Checksum && !j.Restart:
		return fmt.Errorf("an import of other data into %s is unfinished; finish it from its own source, or replace it with this one with --restart", j.Prefix)
	default:
		return nil
	}
}

// alreadyDone is false if the prefix is empty, and true if it holds the source's
// objects. Any other data there is an error.
func (j *importJob) alreadyDone(ctx context.Context) (bool, error) {
	database, err := j.store.Latest(ctx)
	if err != nil {
		return false, err
	}
	if occupied, err := hasRows(ctx, database, j.Prefix); !occupied {
		return false, err
	}
	j.Progress.Begin("comparing", j.contents.Objects)
	_, err = compare(ctx, j.source, database, j.Prefix, func(*Entry) bool { return true }, j.Progress)
	if difference := (*differenceError)(nil); errors.As(err, &difference) {
		return false, fmt.Errorf("the database already holds other data under %s (%w); import into a new database, or name one cluster with --prefix", j.Prefix, err)
	}
	return err == nil, err
}

func (j *importJob) claim(ctx context.Context, marker *Marker) error {
	resuming := marker.Revision != kv.Absent
	if err := maintain.PrepareToWrite(ctx, j.store); err != nil {
		return err
	}
	if err := marker.claim(ctx, j.store); err != nil || resuming {
		return err
	}
	// An apiserver may have started since the prefix was found empty.
	database, err := j.store.Latest(ctx)
	if err != nil {
		return err
	}
	if occupied, err := hasRows(ctx, database, j.Prefix); !occupied {
		return err
	}
	return errors.Join(
		fmt.Errorf("something began to write under %s as the import started; stop its apiservers, and import into a new database", j.Prefix),
		marker.remove(ctx, j.store))
}

// finish verifies the database and opens it to apiservers. The marker goes last,
// so that a crash at any point leaves an import that can be resumed.
func (j *importJob) finish(ctx context.Context, marker *Marker) (revision.Revision, error) {
	database, err := j.store.Latest(ctx)
	if err != nil {
		return 0, err
	}
	// Every row with a TTL was written after the marker.
	elapsed := database.Timestamp().Sub(marker.Revision.Timestamp())
	j.Progress.Begin("verifying", j.contents.Objects)
	found, err := compare(ctx, j.source, database, j.Prefix, func(entry *Entry) bool { return entry.TTL <= elapsed }, j.Progress)
	if err != nil {
		return 0, fmt.Errorf("verification failed: %w", err)
	}
	if found != j.contents {
		return 0, fmt.Errorf("verification failed: the source had %d objects with checksum %s, and the database has %d with %s",
			j.contents.Objects, j.contents.Checksum, found.Objects, found.Checksum)
	}
	if _, err := maintain.Reset(ctx, j.store, "an import into "+j.Prefix); err != nil {
		return 0, err
	}
	err = marker.remove(ctx, j.store)
	return marker.Revision, err
}

// Abort removes an unfinished import and all that it wrote, and returns its prefix.
func Abort(ctx context.Context, store *kv.Store, progress Progress) (string, error) {
	state, err := store.Heads(ctx)
	if err != nil {
		return "", err
	}
	marker := MarkerOf(state)
	if marker == nil {
		return "", errors.New("no import is unfinished, so there is nothing to abort")
	}
	if err := marker.claim(ctx, store); err != nil {
		return "", err
	}
	progress.Begin("removing", -1)
	if _, err := synchronize(ctx, store, marker, func(func(Entry, error) bool) {}, progress); err != nil {
		return "", err
	}
	return marker.Prefix, marker.remove(ctx, store)
}

func hasRows(ctx context.Context, database *kv.Snapshot, prefix string) (bool, error) {
	return database.Scan(ctx, table.Prefix(prefix), 1, func(table.Row) error { return kv.ErrStop })
}
