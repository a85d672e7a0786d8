package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize/english"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ImportOptions configure Import and Follow.
type ImportOptions struct {
	// Prefix selects the keys. It starts and ends with a slash. Without it, an import that would leave out a key is refused.
	Prefix string
	// To, if it is set, replaces Prefix in each key. Prefix then defaults to /registry/.
	To string
	// Tenant, if it is set, gets the keys. It must have none yet, or none in the part that Prefix names. Without own keys, they move under its prefix.
	Tenant string
	// Restart lets this source replace an unfinished import of another.
	Restart bool
	// Rehearsal lets Import read a source that is in use, and so miss its later writes.
	Rehearsal bool
	// Confirm asks the operator, and returns an error for a no. If it is nil, the answer is no.
	Confirm func(question string) error
	// Inform, unless it is nil, tells the operator something.
	Inform   func(note string)
	Progress progress.Reporter

	// cloneOf is the tenant that is the source, if one is. cloneInto then began the life of Tenant that the copy is meant for.
	cloneOf   string
	cloneInto revision.Revision
}

// Destination returns a stored prefix under which all the keys go.
func (o ImportOptions) Destination() string {
	if o.Tenant != "" {
		return table.TenantPrefix(o.Tenant)
	}
	return cmp.Or(o.To, o.Prefix, "/")
}

// ImportResult describes a finished import.
type ImportResult struct {
	// Contents are what was verified.
	Contents
	// Prefix is the start of the source's keys that were taken, and To what replaced it, if anything did.
	Prefix  string  `json:"prefix"`
	To      string  `json:"to,omitempty"`
	Skipped Skipped `json:"skipped"`
	// Written is below Objects if an earlier import had written some or all of them.
	Written int64 `json:"written"`
	// Revision is the database's revision at the end.
	Revision revision.Revision `json:"revision,string"`
	// SourceRevision is the revision of the source that the database now has.
	SourceRevision int64 `json:"sourceRevision,string"`
	// VerifiedRevision is set after Follow, to the revision of the source that had Contents.
	VerifiedRevision int64 `json:"verifiedRevision,string,omitzero"`
	Kept             Kept  `json:"kept,omitzero"`
	// Missed counts the writes to a running source after the revision that was imported.
	Missed int64 `json:"missedWrites"`
}

// Import copies the keys under a prefix from source into a database that has
// none there, verifies them, and makes the prefix's clients list again. It writes
// nothing until it has read the whole source once. After any failure, the same
// call resumes; until then no apiserver serves the prefix. A running source must not be in use.
//
// If Follow has been mirroring the source, Import applies only the rest.
func Import(ctx context.Context, database *engine.Engine, source Source, options ImportOptions) (ImportResult, error) {
	job, err := newImportJob(ctx, database, source, options)
	if err != nil {
		return ImportResult{}, err
	}
	if err := job.checkNoReplica(ctx); err != nil {
		return ImportResult{}, err
	}
	if job.etcd != nil {
		if followed, err := job.followed(ctx, job.etcd); err != nil {
			return ImportResult{}, err
		} else if followed != nil {
			return job.finishFollowed(ctx, followed)
		}
	}
	contents, heartbeats, err := job.survey(ctx, source, func(table.Row) {})
	if err != nil {
		return ImportResult{}, err
	}
	mustBeIdle := job.etcd != nil && !job.Rehearsal
	if mustBeIdle {
		job.Progress.Begin("listening for apiservers", -1)
		if _, err := job.checkIdle(ctx, heartbeats); err != nil {
			return ImportResult{}, advise(err, "stop every apiserver and run this again, or import with --follow. For a copy that may lack writes, add --rehearsal")
		}
	}
	result := ImportResult{Contents: contents, SourceRevision: source.Revision()}
	d, err := job.claim(ctx, source, contents, nil)
	if errors.Is(err, errAlreadyImported) {
		return job.report(ctx, result)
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
	if mustBeIdle {
		if _, err := job.checkUnwritten(ctx, source.Revision()); err != nil {
			return ImportResult{}, unfinished(ctx, d.Work, err, "the import is unfinished: stop every apiserver, and run it again with --restart")
		}
	}
	result.Kept = kept
	return job.finish(ctx, d, result)
}

var errAlreadyImported = errors.New("the database already has these objects, from an import that has finished")

type importJob struct {
	ImportOptions
	database *engine.Engine
	// etcd is nil unless the source is running.
	etcd *etcdsource.Reader
	file manifest
	// taken is the start of the source's keys that are imported. keys may say the same with a longer prefix.
	taken   string
	keys    selection
	skipped Skipped
	// named is the stored prefix that the options name, and target the part of it that is claimed, both as
	// the command first saw them. If target changes hands after that, the command is superseded.
	named, target *engine.Inspection
	// saved are the file's records that the import brings, in order.
	saved    []engine.Saved
	affected []engine.Affected
	// clusters are the stored prefixes under which the source has Namespaces.
	clusters []string
	// earlierAbort is the last abort from before a cutover began.
	earlierAbort revision.Revision
}

func (j *importJob) inform(format string, args ...any) {
	if j.Inform != nil {
		j.Inform(fmt.Sprintf(format, args...))
	}
}

func (j *importJob) finish(ctx context.Context, d *destination, result ImportResult) (ImportResult, error) {
	if err := d.Finish(ctx, j.affected...); err != nil {
		return ImportResult{}, d.unfinished(ctx, err)
	}
	result.Written = d.written
	return j.report(ctx, result)
}

func (j *importJob) report(ctx context.Context, result ImportResult) (ImportResult, error) {
	if err := j.informOfSettings(ctx); err != nil {
		return ImportResult{}, err
	}
	result.Prefix, result.Skipped, result.Revision = cmp.Or(j.taken, "/"), j.skipped, j.database.LastRevisions().Revision
	if j.keys.moved {
		result.To = cmp.Or(j.To, j.keys.to)
	}
	if j.etcd == nil {
		return result, nil
	}
	// A writer may have come as the import finished. Only a rehearsal may lack writes.
	missed, _, err := j.etcd.WritesSince(ctx, result.Prefix, result.SourceRevision)
	lacks := fmt.Sprintf("the database lacks %s to the source after revision %d", english.Plural(int(missed), "write", ""), result.SourceRevision)
	switch {
	case missed > 0 && !j.Rehearsal:
		return ImportResult{}, fmt.Errorf("the import has finished, but %s; stop every apiserver, drop the copy, and import again", lacks)
	case missed > 0:
		j.inform("%s", lacks)
	case err != nil:
		j.inform("the writes to the source after revision %d could not be counted: %v", result.SourceRevision, err)
	}
	result.Missed = missed
	return result, nil
}

// survey reads the source through, to find whatever would stop the import halfway.
// It also returns the directories in which apiservers announce themselves.
func (j *importJob) survey(ctx context.Context, source Source, visit func(table.Row)) (_ Contents, heartbeats []string, err error) {
	objects := int64(-1)
	if j.etcd != nil {
		if objects, err = source.Count(ctx, table.Prefix(j.keys.from)); err != nil {
			return Contents{}, nil, err
		}
	}
	j.Progress.Begin("checking", objects)
	found, clusters, seen := newTally(), newSourceClusters(j.file), checkpoint{}
	// The clients of the prefix that is named will reach every key.
	mustBeOne := j.cloneOf == "" && (j.Tenant != "" || j.keys.moved)
	for entry, err := range j.keys.entries(ctx, source) {
		if err != nil {
			return Contents{}, nil, err
		}
		visit(entry)
		found.add(entry.Key, entry.Value)
		seen.noteHeartbeat(j.keys.original(entry.Key), &entry)
		if cluster := kubekeys.ClusterProvenBy(entry.Key, entry.Value); cluster != "" && !slices.Contains(j.clusters, cluster) {
			j.clusters = append(j.clusters, cluster)
		}
		if mustBeOne {
			clusters.add(j.keys.original(entry.Key), entry.Value)
		}
		j.Progress.Advance(1)
	}
	if found.objects > 0 {
		return found.contents(), seen.Heartbeats, clusters.checkOne(j.Prefix)
	}
	other, err := firstKey(ctx, source, "/")
	if other != "" {
		return Contents{}, nil, fmt.Errorf("the source has no keys under %s, but has others, such as %.200q; check --prefix", j.taken, other)
	}
	return Contents{}, nil, cmp.Or(err, errors.New("the source has no Kubernetes keys"))
}

// checkClaim has all that can refuse the claim for a surveyed source.
func (j *importJob) checkClaim(ctx context.Context, source Source, contents Contents) error {
	switch found := j.target.Record(); {
	case found.Unfinished() == nil:
		return j.checkNew(ctx, source, contents)
	case found.State != engine.Importing:
		return found.Unfinished()
	case found.Checksum == contents.Checksum, j.Restart:
		return nil
	case found.Follow != nil:
		return fmt.Errorf("an import into %s is following the keys under %s of an etcd; finish it with `spannerstore cutover`, "+
			"or replace it with this one with --restart", found.Prefix, found.From)
	default:
		return fmt.Errorf("an import of other data into %s is unfinished; finish it from its own source, or replace it with this one with --restart", found.Prefix)
	}
}

// claim starts an import of a surveyed source, or takes over one that may be resumed with it.
func (j *importJob) claim(ctx context.Context, source Source, contents Contents, follow *checkpoint) (*destination, error) {
	if err := j.checkClaim(ctx, source, contents); err != nil {
		return nil, err
	}
	found := j.target.Record()
	notes := engine.Notes{From: j.keys.from, CloneOf: j.cloneOf, NoLedger: found.NoLedger}
	if follow == nil {
		notes.Checksum = contents.Checksum
	}
	d, err := claimDestination(ctx, j.target, notes, follow, j.savedAt(found.Prefix))
	switch {
	case err != nil:
		return nil, err
	case found.Unfinished() == nil:
		return d, j.checkStillEmpty(ctx, d)
	case found.Checksum != contents.Checksum:
		return d, d.adoptUnlisted(ctx, j.target)
	default:
		return d, nil
	}
}

// checkNew has all that can refuse an import which is not yet under way.
func (j *importJob) checkNew(ctx context.Context, source Source, contents Contents) error {
	occupied := j.checkEmpty(ctx, source, contents)
	if errors.Is(occupied, errAlreadyImported) {
		return occupied
	}
	// An overlap is the better reason to give, as it names the other cluster.
	if err := cmp.Or(j.target.CheckApart(ctx, j.clusters...), occupied); err != nil {
		return err
	}
	return j.confirm(ctx)
}

// checkEmpty returns errAlreadyImported if the prefix has the source's objects.
func (j *importJob) checkEmpty(ctx context.Context, source Source, contents Contents) error {
	now, err := j.database.Inspect(ctx, j.target.Prefix)
	if err != nil {
		return err
	}
	if work := now.Unfinished(); len(work) > 0 {
		return work[0].Unfinished()
	}
	first, err := now.Present.First(ctx, clusterKeys)
	if first == nil {
		return err
	}
	j.Progress.Begin("comparing", contents.Objects)
	err = newTally().compare(j.keys.entries(ctx, source), now.Present.All(ctx), j.Progress, func(entry, _ *table.Row) bool { return entry != nil && entry.TTL > 0 })
	if errors.As(err, new(*differenceError)) {
		if j.etcd != nil && now.Moved().IsFrom(j.etcd.Cluster()) {
			return fmt.Errorf("a cutover has already moved this etcd's cluster to %s, so nothing is left to import; "+
				"only if you have gone back to etcd since, drop the database's copy to move the cluster again", j.target.Prefix)
		}
		advice := fmt.Sprintf("its first key is %.200q; drop or rm what is there, ", first.Key) + "import into a new database, name one cluster with --prefix, or give it another prefix with --to"
		if j.Tenant != "" {
			advice = "choose another tenant, drop this one first, or name a part of it that is empty with --prefix"
		}
		return fmt.Errorf("the database already has other data under %s (%w); %s", j.target.Prefix, err, advice)
	}
	return cmp.Or(err, errAlreadyImported)
}

// checkStillEmpty withdraws a new claim if an apiserver has written since the prefix was found empty.
func (j *importJob) checkStillEmpty(ctx context.Context, d *destination) error {
	now, err := present(ctx, d.Work)
	if err != nil {
		return err
	}
	if first, err := now.First(ctx, clusterKeys); first == nil {
		return err
	}
	return errors.Join(fmt.Errorf("something began to write under %s as the import started; stop its apiservers, and import into a new database", j.keys.to), d.Withdraw(ctx))
}
