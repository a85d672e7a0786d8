package transfer

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// quietPeriod is how long a followed source must go unwritten. A cluster's leader
// leases are renewed every two seconds. An idle apiserver shows by its heartbeat.
const quietPeriod = 2100 * time.Millisecond

// ErrStillWritten refuses to finish an import whose source is in use.
var ErrStillWritten = errors.New("the source is still being written")

// cutOver finishes what Follow began, in a time that follows the changes that are
// left. A follower goes on undisturbed unless the source is quiet.
func (j *importJob) cutOver(ctx context.Context, etcd *EtcdReader, followed *checkpoint) (ImportResult, error) {
	if err := j.checkNoApiserver(ctx, etcd, followed); err != nil {
		return ImportResult{}, err
	}
	if err := pause(ctx, quietPeriod-time.Since(etcd.seen)); err != nil {
		return ImportResult{}, err
	}
	last, err := j.checkUnwritten(ctx, etcd, etcd.revision)
	if err != nil {
		return ImportResult{}, err
	}
	d, err := j.resumeFollowing(ctx, etcd)
	if err != nil {
		return ImportResult{}, err
	}
	if err := (&mirror{importJob: j, etcd: etcd, d: d}).run(ctx, last); err != nil {
		return ImportResult{}, j.unfinished(err)
	}
	done := d.marker.Follow
	if err := j.checkNoApiserver(ctx, etcd, done); err != nil {
		return ImportResult{}, err
	}
	if _, err := j.checkUnwritten(ctx, etcd, last); err != nil {
		return ImportResult{}, err
	}
	result := ImportResult{Contents: done.Verified, Written: d.written, SourceRevision: done.Revision, VerifiedRevision: done.VerifiedAt, Kept: done.Kept}
	result.Revision, err = d.open(ctx)
	return result, j.unfinished(err)
}

// checkUnwritten returns the revision up to which nothing was written after since.
func (j *importJob) checkUnwritten(ctx context.Context, etcd *EtcdReader, since int64) (int64, error) {
	writes, last, err := etcd.WritesSince(ctx, j.keys.from, since)
	if writes > 0 {
		return 0, fmt.Errorf("%w under %s (writes since this command started: %d); stop every apiserver and run it again, or go on with --follow",
			ErrStillWritten, j.keys.from, writes)
	}
	return last, err
}

func (j *importJob) checkNoApiserver(ctx context.Context, etcd *EtcdReader, followed *checkpoint) error {
	now, err := etcd.now(ctx)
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
