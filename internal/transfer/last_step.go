package transfer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/pause"
)

// quietPeriod is how long a running source must go unwritten. A cluster's leader
// leases are renewed every two seconds. An idle apiserver shows by its heartbeat.
const quietPeriod = 2100 * time.Millisecond

// errStillWritten refuses an import whose source is in use.
var errStillWritten = errors.New("the source is still being written")

// finishFollowed finishes what Follow began, in a time that follows the changes that are
// left. A follower goes on undisturbed unless the source is quiet.
func (j *importJob) finishFollowed(ctx context.Context, followed *checkpoint) (ImportResult, error) {
	const advice = "stop every apiserver and run this again, or go on with --follow"
	last, err := j.checkIdle(ctx, followed.Heartbeats)
	if err != nil {
		return ImportResult{}, advise(err, advice)
	}
	d, err := j.resumeFollowing(ctx, followed)
	if err != nil {
		return ImportResult{}, err
	}
	if err := (&mirror{importJob: j, d: d}).run(ctx, last); err != nil {
		return ImportResult{}, d.unfinished(ctx, err)
	}
	done := d.follow
	if err := j.checkNoApiserver(ctx, done.Heartbeats); err != nil {
		return ImportResult{}, advise(err, advice)
	}
	if _, err := j.checkUnwritten(ctx, last); err != nil {
		return ImportResult{}, advise(err, advice)
	}
	return j.finish(ctx, d, ImportResult{Contents: done.Verified, SourceRevision: done.Revision, VerifiedRevision: done.VerifiedAt, Kept: done.Kept})
}

// checkNoReplica keeps an import from finishing behind replicas that would go on passing calls to etcd.
func (j *importJob) checkNoReplica(ctx context.Context) error {
	replicas, err := j.database.Replicas(ctx, j.target.Prefix)
	if err != nil || len(replicas) == 0 {
		return err
	}
	return fmt.Errorf("the replica %s passes the calls for %s on to an etcd, and would go on doing so; "+
		"import that etcd with --follow and finish with `spannerstore cutover`, or first stop every replica that has --from-etcd", replicas[0].Name, replicas[0].Prefix)
}

// advise says what to do about a source that is in use, and leaves other errors as they are.
func advise(err error, advice string) error {
	if errors.Is(err, errStillWritten) {
		return fmt.Errorf("%w; %s", err, advice)
	}
	return err
}

// checkIdle refuses a source that is in use. It returns the revision up to which nothing was written since the command started.
func (j *importJob) checkIdle(ctx context.Context, heartbeats []string) (int64, error) {
	if err := j.checkNoApiserver(ctx, heartbeats); err != nil {
		return 0, err
	}
	pause.For(ctx, quietPeriod-time.Since(j.etcd.Seen()))
	return j.checkUnwritten(ctx, j.etcd.Revision())
}

// checkUnwritten returns the revision up to which nothing was written after since.
func (j *importJob) checkUnwritten(ctx context.Context, since int64) (int64, error) {
	writes, last, err := j.etcd.WritesSince(ctx, j.taken, since)
	if writes > 0 {
		return 0, fmt.Errorf("%w under %s (writes since this command started: %d)", errStillWritten, j.taken, writes)
	}
	return last, err
}

func (j *importJob) checkNoApiserver(ctx context.Context, heartbeats []string) error {
	now, err := j.etcd.Now(ctx)
	if err != nil {
		return err
	}
	for _, directory := range heartbeats {
		for entry, err := range now.Entries(ctx, directory) {
			if err != nil {
				return err
			}
			if entry.TTL > 0 {
				return fmt.Errorf("%w: an apiserver has the key %q (the key of one that was killed expires within %s)", errStillWritten, entry.Key, entry.TTL)
			}
		}
	}
	return nil
}
