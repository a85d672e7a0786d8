package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ImportOptions configure Import and Follow.
type ImportOptions struct {
	// Prefix selects the keys. It starts and ends with a slash.
	Prefix string
	// To, if it is set, replaces Prefix in each key.
	To string
	// Restart lets this source replace an unfinished import of another.
	Restart  bool
	Progress Progress
}

// ImportResult describes a finished import.
type ImportResult struct {
	// Contents are what was verified.
	Contents
	// Written is below Objects if an earlier import had written some or all of them.
	Written int64 `json:"written"`
	// Revision is the database's revision at the end.
	Revision revision.Revision `json:"revision,string"`
	// SourceRevision is the revision of the source that the database now holds.
	SourceRevision int64 `json:"sourceRevision,string"`
	// VerifiedRevision is set after Follow, to the revision of the source that had Contents.
	VerifiedRevision int64 `json:"verifiedRevision,string,omitzero"`
	Kept             Kept  `json:"kept,omitzero"`
}

// Import copies the keys under a prefix from source into a database that has
// none there, verifies them, and makes the prefix's clients list again. It writes
// nothing until it has read the whole source once. After any failure, the same
// call resumes; until then no apiserver serves the prefix.
//
// If Follow has been mirroring the source, Import applies only the rest.
func Import(ctx context.Context, store *kv.Store, source Source, options ImportOptions) (ImportResult, error) {
	job, marker, err := newImportJob(ctx, store, source, options)
	if err != nil {
		return ImportResult{}, err
	}
	if etcd, live := source.(*EtcdReader); live && job.follows(marker, etcd) {
		return job.cutOver(ctx, etcd, marker.Follow)
	}
	contents, err := job.survey(ctx, source)
	if err != nil {
		return ImportResult{}, err
	}
	d, err := job.claim(ctx, source, contents, nil)
	if errors.Is(err, errAlreadyImported) {
		return ImportResult{Contents: contents, Revision: store.LastHeads().Revision, SourceRevision: source.Revision()}, nil
	}
	if err != nil {
		return ImportResult{}, err
	}
	found, kept, err := job.copy(ctx, d, job.keys.entries(ctx, source), contents.Objects)
	if err == nil && found != contents {
		err = fmt.Errorf("verification failed: the source had %d objects with checksum %s, and the database has %d with %s",
			contents.Objects, contents.Checksum, found.Objects, found.Checksum)
	}
	result := ImportResult{Contents: contents, Written: d.written, SourceRevision: source.Revision(), Kept: kept}
	if err == nil {
		result.Revision, err = d.open(ctx)
	}
	return result, job.unfinished(err)
}

var errAlreadyImported = errors.New("the database already holds these objects, from an import that has finished")

type importJob struct {
	ImportOptions
	keys  selection
	store *kv.Store
}

// newImportJob also returns the marker of an unfinished import into the same prefix, or nil.
func newImportJob(ctx context.Context, store *kv.Store, source Source, options ImportOptions) (*importJob, *Marker, error) {
	job := &importJob{ImportOptions: options, keys: selection{options.Prefix, cmp.Or(options.To, options.Prefix)}, store: store}
	marker, err := markerAt(ctx, store, job.keys.to)
	if marker != nil || job.keys != (selection{"/", "/"}) {
		return job, marker, err
	}
	// An import of everything from a source with one cluster leaves the rest of the database free.
	common, err := commonPrefix(ctx, source, MarkersOf(store.LastHeads(), "/"))
	if err != nil {
		return nil, nil, err
	}
	job.keys = selection{common, common}
	marker, err = markerAt(ctx, store, common)
	return job, marker, err
}

func (j *importJob) unfinished(err error) error {
	if err == nil || errors.Is(err, ErrTakenOver) {
		return err
	}
	return fmt.Errorf("%w; the import is unfinished: run it again to resume, or remove it with `spannerstore import --abort --prefix %s`", err, j.keys.to)
}

// survey reads the source through, to find whatever would stop the import halfway.
func (j *importJob) survey(ctx context.Context, source Source) (Contents, error) {
	j.Progress.Begin("checking", -1)
	found := newTally()
	for entry, err := range j.keys.entries(ctx, source) {
		if err != nil {
			return Contents{}, err
		}
		found.add(entry.Key, entry.Value)
		j.Progress.Advance(1)
	}
	if found.objects > 0 {
		return found.contents(), nil
	}
	other, err := firstKey(ctx, source)
	if other != "" {
		return Contents{}, fmt.Errorf("the source has no keys under %s, but has others, such as %.200q; check --prefix", j.Prefix, other)
	}
	return Contents{}, cmp.Or(err, errors.New("the source holds no Kubernetes keys"))
}

// claim starts an import of a surveyed source, or takes over one that may be resumed with it.
func (j *importJob) claim(ctx context.Context, source Source, contents Contents, follow *checkpoint) (*destination, error) {
	return takeOver(ctx, j.store, j.keys.to, func(marker *Marker) (_ *Marker, err error) {
		switch {
		case marker == nil:
			marker, err = &Marker{Prefix: j.keys.to}, j.checkEmpty(ctx, source, contents)
		case marker.Dropping:
			err = marker.Unfinished()
		case marker.Checksum == contents.Checksum:
			err = inherit(ctx, j.store, marker, j.keys.entries(ctx, source))
		case j.Restart:
			err = inherit(ctx, j.store, marker, nil)
		case marker.Follow != nil:
			err = fmt.Errorf("an import into %s is following the keys under %s of an etcd; finish it with the command that started it, without --follow, "+
				"or replace it with this one with --restart", marker.Prefix, marker.From)
		default:
			err = fmt.Errorf("an import of other data into %s is unfinished; finish it from its own source, or replace it with this one with --restart", marker.Prefix)
		}
		marker.From, marker.Checksum, marker.Follow = j.keys.from, contents.Checksum, follow
		if follow != nil {
			marker.Checksum = ""
		}
		return marker, err
	})
}

// checkEmpty returns errAlreadyImported if the prefix holds the source's objects.
func (j *importJob) checkEmpty(ctx context.Context, source Source, contents Contents) error {
	if occupied, err := hasRows(ctx, j.store, table.Prefix(j.keys.to)); !occupied {
		return err
	}
	database, err := j.store.Latest(ctx)
	if err != nil {
		return err
	}
	j.Progress.Begin("comparing", contents.Objects)
	_, err = compare(ctx, j.keys.entries(ctx, source), database, j.keys.to, j.Progress,
		func(entry *Entry, _ *table.Row) bool { return entry != nil && entry.TTL > 0 })
	if difference := (*differenceError)(nil); errors.As(err, &difference) {
		return fmt.Errorf("the database already holds other data under %s (%w); import into a new database, name one cluster with --prefix, "+
			"or give it another prefix with --to", j.keys.to, err)
	}
	if err != nil {
		return err
	}
	return errAlreadyImported
}

// copy writes entries, and reads them back.
func (j *importJob) copy(ctx context.Context, d *destination, entries iter.Seq2[Entry, error], objects int64) (Contents, Kept, error) {
	j.Progress.Begin("writing", objects)
	if err := d.synchronize(ctx, entries, j.Progress); err != nil {
		return Contents{}, Kept{}, err
	}
	j.Progress.Begin("verifying", objects)
	return d.verify(ctx, entries, j.Progress)
}
