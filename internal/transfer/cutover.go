package transfer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/pause"
)

// quietPeriod is how long a followed source must go unwritten. A cluster's leader
// leases are renewed every two seconds. An idle apiserver shows by its heartbeat.
const quietPeriod = 2100 * time.Millisecond

// ErrStillWritten refuses to finish an import whose source is in use.
var ErrStillWritten = errors.New("the source is still being written")

// cutOver finishes what Follow began, in a time that follows the changes that are
// left. A follower goes on undisturbed unless the source is quiet.
func (j *importJob) cutOver(ctx context.Context, etcd *etcdsource.Reader, followed *checkpoint) (ImportResult, error) {
	if err := j.checkNoApiserver(ctx, etcd, followed); err != nil {
		return ImportResult{}, err
	}
	pause.For(ctx, quietPeriod-time.Since(etcd.Seen()))
	last, err := j.checkUnwritten(ctx, etcd, etcd.Revision())
	if err != nil {
		return ImportResult{}, err
	}
	d, err := j.resumeFollowing(ctx, followed)
	if err != nil {
		return ImportResult{}, err
	}
	if err := (&mirror{importJob: j, etcd: etcd, d: d}).run(ctx, last); err != nil {
		return ImportResult{}, d.unfinished(ctx, err)
	}
	done := d.follow
	if err := j.checkNoApiserver(ctx, etcd, done); err != nil {
		return ImportResult{}, err
	}
	if _, err := j.checkUnwritten(ctx, etcd, last); err != nil {
		return ImportResult{}, err
	}
	return j.finish(ctx, d, ImportResult{Contents: done.Verified, SourceRevision: done.Revision, VerifiedRevision: done.VerifiedAt, Kept: done.Kept})
}

// checkUnwritten returns the revision up to which nothing was written after since.
func (j *importJob) checkUnwritten(ctx context.Context, etcd *etcdsource.Reader, since int64) (int64, error) {
	writes, last, err := etcd.WritesSince(ctx, j.keys.from, since)
	if writes > 0 {
		return 0, fmt.Errorf("%w under %s (writes since this command started: %d); stop every apiserver and run it again, or go on with --follow",
			ErrStillWritten, j.keys.from, writes)
	}
	return last, err
}

func (j *importJob) checkNoApiserver(ctx context.Context, etcd *etcdsource.Reader, followed *checkpoint) error {
	now, err := etcd.Now(ctx)
	if err != nil {
		return err
	}
	for _, directory := range followed.Heartbeats {
		for entry, err := range now.Entries(ctx, directory) {
			if err != nil {
				return err
			}
			if entry.TTL > 0 {
				return fmt.Errorf("%w: an apiserver holds %q; stop every apiserver and run this again, or go on with --follow. "+
					"The key of one that was killed expires within %s", ErrStillWritten, entry.Key, entry.TTL)
			}
		}
	}
	return nil
}
