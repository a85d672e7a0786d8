package transfer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dustin/go-humanize/english"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/internal/cutover"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/table"
)

// mostLag is how long the mirror of a cluster that runs may take to copy a change.
const mostLag = 5 * time.Second

// cutoverChecks has all that can refuse a cutover before it asks. They write nothing.
type cutoverChecks struct {
	*importJob
	passed func(check, finding string)
	// replicas pass calls on to the source. If there are none, its apiservers must be stopped.
	replicas []engine.Replica
}

func (c *cutoverChecks) run(ctx context.Context) error {
	for _, step := range []struct {
		name  string
		check func(context.Context) (string, error)
	}{{"Source", c.checkClosing}, {"Replicas", c.checkReplicas}, {"Mirror", c.checkLag}, {"Clients", c.checkClients}, {"Copy", c.checkCopy}} {
		finding, err := step.check(ctx)
		if err != nil {
			return err
		}
		c.passed(step.name, finding)
	}
	return nil
}

// runAgain repeats the checks that are quick.
func (c *cutoverChecks) runAgain(ctx context.Context) error {
	if _, err := c.checkClosing(ctx); err != nil {
		return err
	}
	if _, err := c.checkReplicas(ctx); err != nil {
		return err
	}
	return c.checkAnnouncements(ctx)
}

// verifiedCheckpoint takes a new look at the import, and refuses any but one with a whole copy of this source.
func (j *importJob) verifiedCheckpoint(ctx context.Context) (*checkpoint, error) {
	if err := j.lookAgain(ctx); err != nil {
		return nil, err
	}
	// The claim is made on this same look, so it fails after any later abort.
	if j.isAborted(j.target) {
		return nil, errAborted
	}
	if cutover.Running(j.target) != nil {
		return nil, errors.New("another cutover has begun meanwhile")
	}
	now, err := j.etcd.Now(ctx)
	if err != nil {
		return nil, err
	}
	followed, err := j.followed(ctx, now)
	switch {
	case err != nil:
		return nil, err
	case followed == nil:
		return nil, fmt.Errorf("no import into %s is following the keys under %s; start `spannerstore import --follow`, "+
			"and give this command the same --from-etcd, --prefix, --to and --tenant", j.target.Prefix, j.keys.from)
	case followed.Revision == 0:
		return nil, errors.New("the copy is not whole yet; wait until `spannerstore import --follow` says that it is following")
	default:
		return followed, nil
	}
}

// watchFromCheckpoint returns the changes that the copy may lack, and a checkpoint from which they start.
func (j *importJob) watchFromCheckpoint(ctx context.Context) (*etcdsource.Changes, *checkpoint, error) {
	for attempt := 1; ; attempt++ {
		followed, err := j.verifiedCheckpoint(ctx)
		if err != nil {
			return nil, nil, err
		}
		changes := j.etcd.Changes(ctx, j.keys.from, followed.Revision)
		if err = changes.Wait(ctx); err == nil {
			return changes, followed, nil
		}
		changes.Close()
		if attempt == watchAttempts || !pause.For(ctx, mirrorInterval) {
			return nil, nil, fmt.Errorf("%w; make sure that `spannerstore import --follow` is running, and run this again", err)
		}
	}
}

// checkLag lets a stopped cluster do without a mirror, as the cutover copies what is left.
func (c *cutoverChecks) checkLag(ctx context.Context) (string, error) {
	source, err := c.etcd.Now(ctx)
	for ; err == nil; pause.For(ctx, standByInterval) {
		if err = c.lookAgain(ctx); err != nil {
			break
		}
		behind, lag := source.Revision()-FollowedTo(c.target.Record()), time.Since(source.Seen())
		switch {
		case behind <= 0:
			return fmt.Sprintf("at most %.1f s behind", max(lag.Seconds(), 0.1)), nil
		case len(c.replicas) == 0:
			return english.Plural(int(behind), "revision", "") + " behind, which this command will copy", nil
		case lag > mostLag:
			return "", fmt.Errorf("the mirror is over %s behind etcd; make sure that `spannerstore import --follow` is running, and wait until its lag is small", mostLag)
		}
	}
	return "", err
}

// checkCopy compares every key that stays the same meanwhile. The others are the mirror's to write.
func (c *cutoverChecks) checkCopy(ctx context.Context) (string, error) {
	changes, _, err := c.watchFromCheckpoint(ctx)
	if err != nil {
		return "", err
	}
	defer changes.Close()
	var (
		differences []*differenceError
		objects     int
		changed     = sets.New[string]()
		compared    = make(chan int64, 1)
	)
	steps, ctx := errgroup.WithContext(ctx)
	steps.Go(func() (err error) {
		if objects, differences, err = c.findDifferences(ctx); err != nil {
			return err
		}
		now, err := c.etcd.Now(ctx)
		if err == nil {
			compared <- now.Revision()
		}
		return err
	})
	steps.Go(func() error { return c.gatherKeys(ctx, changes, compared, changed) })
	if err := steps.Wait(); err != nil {
		return "", err
	}
	for _, difference := range differences {
		if !changed.Has(difference.key) {
			return "", fmt.Errorf("the copy does not equal the source: %w. If the database has that key, delete it with `spannerstore rm`. "+
				"Then run `spannerstore import --follow --restart`, which writes what is missing", difference)
		}
	}
	return "equals the source, in " + english.Plural(objects, "object", ""), nil
}

func (c *cutoverChecks) findDifferences(ctx context.Context) (objects int, differences []*differenceError, _ error) {
	total, err := c.etcd.Count(ctx, table.Prefix(c.keys.from))
	if err != nil {
		return 0, nil, err
	}
	c.Progress.Begin("comparing", total)
	clusters := sets.New[string]()
	for pair, err := range table.Join(c.keys.entries(ctx, c.etcd), c.target.Present.All(ctx)) {
		if err != nil {
			return 0, nil, err
		}
		// etcd starts every TTL again when it elects a leader, so a copy can expire first.
		expired := pair.Right == nil && pair.Left.TTL > 0
		if !isCopy(pair.Left, pair.Right) && !expired {
			differences = append(differences, differenceOf(pair))
		}
		if pair.Left != nil {
			objects++
			clusters.Insert(kubekeys.ClusterProvenBy(c.keys.original(pair.Key), pair.Left.Value))
			c.Progress.Advance(1)
		}
	}
	return objects, differences, checkUnshared(sets.List(clusters.Delete("")))
}

// gatherKeys adds the stored name of each key that changes, up to the revision that until brings.
func (c *cutoverChecks) gatherKeys(ctx context.Context, changes *etcdsource.Changes, until <-chan int64, keys sets.Set[string]) error {
	for last := int64(never); ; {
		events, upTo, err := changes.Take()
		for _, event := range events {
			keys.Insert(c.keys.rename(string(event.Kv.Key)))
		}
		select {
		case last = <-until:
		default:
		}
		if err != nil || upTo >= last {
			return err
		}
		if err := changes.Wait(ctx); err != nil {
			return err
		}
	}
}
