package transfer

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/pause"
)

// This file has the checks that a cutover would leave no replica and no client behind.
//
// Each replica stores the revisions of the writes that it has passed on. So a write that
// none of them knows of has gone straight to etcd, or through a replica on another database.

const (
	// renewalPeriod is longer than the ten seconds between an idle apiserver's writes.
	renewalPeriod = 12 * time.Second
	// replicaDelay is how long a replica may take to store what it has passed on.
	replicaDelay = 3 * time.Second
)

func (c *cutoverChecks) checkReplicas(ctx context.Context) (string, error) {
	if err := c.readReplicas(ctx); err != nil {
		return "", err
	}
	names := sets.New[string]()
	for _, replica := range c.replicas {
		if c.keys.from != c.keys.to || !strings.HasPrefix(replica.Prefix, c.keys.to) {
			return "", fmt.Errorf("the replica %s serves the keys under %s, which this import does not store under that name, so it would be left behind; "+
				"import without --to, --tenant or a longer --prefix, or stop the replicas and the apiservers first", replica.Name, replica.Prefix)
		}
		names.Insert(replica.Name)
	}
	if len(c.replicas) == 0 {
		return "none passes calls on to this etcd", nil
	}
	return fmt.Sprintf("%d, on %s", len(c.replicas), listed(sets.List(names))), nil
}

func (c *cutoverChecks) readReplicas(ctx context.Context) (err error) {
	c.replicas, err = c.database.Replicas(ctx, c.keys.from)
	c.replicas = slices.DeleteFunc(c.replicas, func(replica engine.Replica) bool { return replica.Cluster != c.etcd.Cluster() })
	return err
}

// checkClients listens until every apiserver must have written, and refuses any write that has not come through a replica.
func (c *cutoverChecks) checkClients(ctx context.Context) (string, error) {
	if len(c.replicas) == 0 {
		return "none is writing", c.checkAnnouncements(ctx)
	}
	announcements, err := c.readAnnouncements(ctx)
	if err != nil {
		return "", err
	}
	period := quietPeriod
	if len(announcements) > 0 {
		period = renewalPeriod
	}
	c.Progress.Begin(fmt.Sprintf("listening to etcd's clients for %.0f s", period.Seconds()), -1)
	writes, err := c.etcd.Listen(ctx, c.keys.from, period)
	if err == nil {
		err = c.checkPassedOn(ctx, writes)
	}
	if err == nil {
		err = c.checkAnnouncements(ctx)
	}
	return describeWriters(writes), err
}

// checkAnnouncements needs little time. It refuses an apiserver that is running, unless its last announcement has come through a replica.
func (c *cutoverChecks) checkAnnouncements(ctx context.Context) error {
	if len(c.replicas) == 0 {
		_, err := c.checkIdle(ctx, checkpointOf(c.target.Record()).Heartbeats)
		return advise(err, "point the apiservers at replicas of `spannerstore serve --from-etcd` on this database, or stop them, and run this again")
	}
	announcements, err := c.readAnnouncements(ctx)
	if err != nil {
		return err
	}
	// An identity stays for an hour after its apiserver has stopped.
	return c.checkPassedOn(ctx, slices.DeleteFunc(announcements, func(w etcdsource.Write) bool { return !kubekeys.AnnouncesApiserver(w.Key) }))
}

// readAnnouncements returns the last write of each key by which an apiserver announces itself.
func (c *cutoverChecks) readAnnouncements(ctx context.Context) (announcements []etcdsource.Write, _ error) {
	directories := sets.New(checkpointOf(c.target.Record()).Heartbeats...)
	for _, replica := range c.replicas {
		directories.Insert(kubekeys.AnnouncementPrefixes(replica.Prefix)...)
	}
	for _, directory := range sets.List(directories) {
		writes, err := c.etcd.LastWrites(ctx, directory)
		if err != nil {
			return nil, err
		}
		announcements = append(announcements, writes...)
	}
	return announcements, nil
}

func (c *cutoverChecks) checkPassedOn(ctx context.Context, writes []etcdsource.Write) error {
	unknown := slices.Clone(writes)
	for started := time.Now(); len(unknown) > 0; pause.For(ctx, standByInterval) {
		overdue := time.Since(started) > replicaDelay
		if err := c.readReplicas(ctx); err != nil {
			return err
		}
		for _, replica := range c.replicas {
			unknown = slices.DeleteFunc(unknown, func(w etcdsource.Write) bool { return replica.Passed.Has(w.Revision) })
		}
		if overdue && len(unknown) > 0 {
			// An apiserver's own key says most about who it is.
			telling := max(slices.IndexFunc(unknown, func(w etcdsource.Write) bool { return kubekeys.AnnouncesApiserver(w.Key) }), 0)
			return fmt.Errorf("whoever wrote %q reaches etcd without a replica on this database, and would be left behind; "+
				"make each apiserver's --etcd-servers name only replicas, check each replica's --database, and run this again", unknown[telling].Key)
		}
	}
	return nil
}

func describeWriters(writes []etcdsource.Write) string {
	addresses := sets.New[string]()
	for _, w := range writes {
		if address, found := kubekeys.ApiserverAddress(w.Key); found {
			addresses.Insert(address)
		}
	}
	finding := english.Plural(len(writes), "write", "") + " came through the replicas, and none any other way"
	if len(addresses) > 0 {
		finding += "; the apiservers are " + listed(sets.List(addresses))
	}
	return finding
}
