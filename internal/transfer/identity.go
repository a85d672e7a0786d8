package transfer

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/table"
)

// An address does not say which source answers at it, and nor does a cluster ID:
// kine has none, and etcds that were set up alike have the same.

// sampleRows of the copy are looked for in a source that may be another. Two
// clusters have next to no object in common, as each has its own UID and times.
const sampleRows = 32

var errAnotherSource = errors.New("this is not the etcd or kine that was being followed")

func anotherSource(evidence string) error {
	return refusalError{fmt.Errorf("%w, as %s; check --from-etcd, or add --restart to replace the copy with this one's data", errAnotherSource, evidence)}
}

// followed returns the checkpoint of the import that was following etcd, or nil if this one starts afresh.
func (j *importJob) followed(ctx context.Context, etcd *etcdsource.Reader) (*checkpoint, error) {
	found := j.target.Record()
	if found.Follow == nil || found.From != j.keys.from {
		return nil, nil
	}
	followed := checkpointOf(found)
	err := j.checkSource(ctx, etcd, followed)
	switch {
	case err == nil, errors.Is(err, etcdsource.ErrCompacted):
		return followed, nil
	case errors.Is(err, errCopyAgain):
		// Only a follower that saw it happen takes another history for a restore from a backup.
		err = anotherSource("it has another history")
	}
	if j.Restart && errors.Is(err, errAnotherSource) {
		return nil, nil
	}
	return nil, err
}

// checkSource is checkHistory, unless now is another source than the copy came from.
func (j *importJob) checkSource(ctx context.Context, now *etcdsource.Reader, followed *checkpoint) error {
	if now.Cluster() != followed.Cluster {
		return anotherSource("it has another cluster ID")
	}
	proven, history := followed.checkHistory(ctx, now)
	if proven {
		return nil
	}
	// Zero is the present.
	revisions := []int64{0}
	if history == nil && followed.Revision != 0 {
		revisions = append(revisions, followed.Revision)
	}
	if err := j.checkSample(ctx, now, revisions); err != nil {
		return err
	}
	return history
}

// checkSample refuses a source that has less than a quarter of the copy's first rows, at any of the revisions.
func (j *importJob) checkSample(ctx context.Context, now *etcdsource.Reader, revisions []int64) error {
	stored, err := j.database.Inspect(ctx, j.keys.to)
	if err != nil {
		return err
	}
	sample, err := stored.Present.Pages(clusterKeys).Next(ctx, sampleRows, table.PageBytes)
	if err != nil {
		return err
	}
	same := 0
	for _, row := range sample.Rows {
		for _, revision := range revisions {
			value, found, err := now.ValueAt(ctx, j.keys.original(row.Key), revision)
			if err != nil && !errors.Is(err, etcdsource.ErrCompacted) {
				return err
			}
			if found && bytes.Equal(value, row.Value) {
				same++
				break
			}
		}
	}
	if 4*same < len(sample.Rows) {
		return anotherSource(fmt.Sprintf("it has %d of the copy's first %d objects", same, len(sample.Rows)))
	}
	return nil
}
