package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ImportOptions configure Import and Follow.
type ImportOptions struct {
	// Prefix selects the keys. It starts and ends with a slash.
	Prefix string
	// To, if it is set, replaces Prefix in each key.
	To string
	// Tenant, if it is set, gets the keys, under the names that To or Prefix gives them. It must have none yet.
	Tenant string
	// Restart lets this source replace an unfinished import of another.
	Restart  bool
	Progress progress.Reporter

	cloneOf string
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
func Import(ctx context.Context, database *engine.Engine, source Source, options ImportOptions) (ImportResult, error) {
	job, err := newImportJob(ctx, database, source, options)
	if err != nil {
		return ImportResult{}, err
	}
	if etcd, live := source.(*etcdsource.Reader); live {
		if followed, err := job.followed(ctx, etcd); err != nil {
			return ImportResult{}, err
		} else if followed != nil {
			return job.cutOver(ctx, etcd, followed)
		}
	}
	contents, err := job.survey(ctx, source)
	if err != nil {
		return ImportResult{}, err
	}
	result := ImportResult{Contents: contents, SourceRevision: source.Revision()}
	d, err := job.claim(ctx, source, contents, nil)
	if errors.Is(err, errAlreadyImported) {
		result.Revision = database.LastHeads().Revision
		return result, nil
	}
	if err != nil {
		return ImportResult{}, err
	}
	found, kept, err := d.copy(ctx, job.keys.entries(ctx, source), contents.Objects, job.Progress)
	if err == nil && found != contents {
		err = fmt.Errorf("verification failed: the source had %d objects with checksum %s, and the database has %d with %s",
			contents.Objects, contents.Checksum, found.Objects, found.Checksum)
	}
	if err != nil {
		return ImportResult{}, d.unfinished(ctx, err)
	}
	result.Kept = kept
	return job.finish(ctx, d, result)
}

var errAlreadyImported = errors.New("the database already holds these objects, from an import that has finished")

type importJob struct {
	ImportOptions
	keys     selection
	database *engine.Engine
	// target is the prefix as the command first saw it. If it changes hands after that, the command is superseded.
	target *engine.Inspection
}

func newImportJob(ctx context.Context, database *engine.Engine, source Source, options ImportOptions) (j *importJob, err error) {
	to := cmp.Or(options.To, options.Prefix)
	j = &importJob{ImportOptions: options, keys: selection{from: options.Prefix, to: to, moved: to != options.Prefix}, database: database}
	if options.Tenant != "" {
		return j, j.aimAtTenant(ctx)
	}
	if j.target, err = database.Inspect(ctx, to); err != nil {
		return nil, err
	}
	if root := j.target.Root(); root != "" {
		return nil, fmt.Errorf("%s belongs to a tenant with own keys; import into it with --tenant", root)
	}
	if j.keys == (selection{from: "/", to: "/"}) && j.target.Record().Unfinished() == nil {
		// An import of everything from a source with one cluster leaves the rest of the database free.
		common, err := commonPrefix(ctx, source, j.target.Unfinished())
		if err != nil {
			return nil, err
		}
		j.keys, j.target = selection{from: common, to: common}, j.target.Within(common)
	}
	return j, j.target.OtherWork()
}

// aimAtTenant claims the whole tenant, so that its record and its settings stay the one that its clients read.
func (j *importJob) aimAtTenant(ctx context.Context) (err error) {
	if j.target, err = j.database.InspectTenant(ctx, j.Tenant); err != nil {
		return err
	}
	if !j.target.Record().IsCluster() {
		return fmt.Errorf("there is no tenant %s; add it with `spannerstore tenant add`", j.Tenant)
	}
	j.keys.to = j.target.Root() + j.keys.to
	if !strings.HasPrefix(j.keys.to, j.target.Prefix) {
		return fmt.Errorf("%s is outside the tenant, whose keys are under %s", j.keys.to, j.target.Prefix)
	}
	return j.target.OtherWork()
}

func (j *importJob) finish(ctx context.Context, d *destination, result ImportResult) (ImportResult, error) {
	if err := d.FinishImport(ctx); err != nil {
		return ImportResult{}, d.unfinished(ctx, err)
	}
	heads, err := j.database.Heads(ctx)
	if err != nil {
		return ImportResult{}, err
	}
	result.Written, result.Revision = d.written, heads.Revision
	return result, nil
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
	found := j.target.Record()
	var sameSource entries
	var err error
	switch {
	case found.Unfinished() == nil:
		err = j.checkEmpty(ctx, source, contents)
	case found.State != engine.Importing:
		err = found.Unfinished()
	case found.Checksum == contents.Checksum:
		sameSource = j.keys.entries(ctx, source)
	case j.Restart:
	case found.Follow != nil:
		err = fmt.Errorf("an import into %s is following the keys under %s of an etcd; finish it with the command that started it, without --follow, "+
			"or replace it with this one with --restart", found.Prefix, found.From)
	default:
		err = fmt.Errorf("an import of other data into %s is unfinished; finish it from its own source, or replace it with this one with --restart", found.Prefix)
	}
	if err != nil {
		return nil, err
	}
	notes := engine.Notes{From: j.keys.from, CloneOf: j.cloneOf, NoLedger: found.NoLedger}
	if follow == nil {
		notes.Checksum = contents.Checksum
	}
	d, err := claimDestination(ctx, j.target, notes, follow)
	switch {
	case err != nil:
		return nil, err
	case found.Unfinished() == nil:
		return d, j.checkStillEmpty(ctx, d)
	default:
		return d, d.adopt(ctx, j.target, sameSource)
	}
}

// checkEmpty returns errAlreadyImported if the prefix holds the source's objects.
func (j *importJob) checkEmpty(ctx context.Context, source Source, contents Contents) error {
	now, err := j.database.Inspect(ctx, j.target.Prefix)
	if err != nil {
		return err
	}
	if work := now.Unfinished(); len(work) > 0 {
		return work[0].Unfinished()
	}
	if first, err := now.Present.First(ctx, clusterKeys); first == nil {
		return err
	}
	j.Progress.Begin("comparing", contents.Objects)
	_, err = compare(j.keys.entries(ctx, source), now.Present.All(ctx), j.Progress, func(entry, _ *table.Row) bool { return entry != nil && entry.TTL > 0 })
	if errors.As(err, new(*differenceError)) {
		return fmt.Errorf("the database already holds other data under %s (%w); import into a new database, name one cluster with --prefix, "+
			"or give it another prefix with --to", j.keys.to, err)
	}
	return cmp.Or(err, errAlreadyImported)
}

// checkStillEmpty withdraws a new claim if an apiserver has written since the prefix was found empty.
func (j *importJob) checkStillEmpty(ctx context.Context, d *destination) error {
	present, err := d.Present(ctx)
	if err != nil {
		return err
	}
	if first, err := present.First(ctx, clusterKeys); first == nil {
		return err
	}
	return errors.Join(fmt.Errorf("something began to write under %s as the import started; stop its apiservers, and import into a new database", j.keys.to), d.Withdraw(ctx))
}
