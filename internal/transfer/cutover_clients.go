package transfer

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/pause"
)

// This file has the checks that a cutover would leave no replica and no apiserver behind.
//
// An apiserver writes the keys that announce it every ten seconds. A replica stores the revision of
// each such write that it has passed on. So a write that no replica knows of has gone straight to etcd.

const (
	// announcementWait is how long an apiserver may stay silent. The key of one that was killed expires by then.
	announcementWait = 16 * time.Second
	// replicaDelay is how long a replica may take to store what it has passed on.
	replicaDelay = 2 * time.Second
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

func (c *cutoverChecks) checkApiservers(ctx context.Context) (string, error) {
	directories := sets.New(checkpointOf(c.target.Record()).Heartbeats...)
	if len(c.replicas) == 0 {
		_, err := c.checkIdle(ctx, sets.List(directories))
		return "none is running", advise(err, "point the apiservers at replicas of `spannerstore serve --from-etcd` on this database, or stop them, and run this again")
	}
	for _, replica := range c.replicas {
		directories.Insert(kubekeys.AnnouncementPrefixes(replica.Prefix)...)
	}
	// first has the revisions at the start, and renewed when each key was first seen with a later one that no replica knew.
	var first map[string]int64
	renewed, started := map[string]time.Time{}, time.Now()
	for ; ; pause.For(ctx, 2*standByInterval) {
		announcements, err := c.readAnnouncements(ctx, directories)
		if err != nil {
			return "", err
		}
		unexplained := maps.Clone(announcements)
		maps.DeleteFunc(unexplained, c.isExplained)
		if len(unexplained) == 0 {
			return c.describeApiservers(announcements), nil
		}
		if first == nil {
			first = announcements
			c.Progress.Begin("listening for apiservers", -1)
		}
		maps.DeleteFunc(renewed, func(key string, _ time.Time) bool { return unexplained[key] == 0 })
		for key, revision := range unexplained {
			waited := time.Since(started) > announcementWait
			switch {
			case revision != first[key] && renewed[key].IsZero():
				renewed[key] = time.Now()
			case revision != first[key] && time.Since(renewed[key]) <= replicaDelay, revision == first[key] && !waited:
			case revision == first[key] && !kubekeys.AnnouncesApiserver(key):
				// An identity stays for an hour after its apiserver has stopped.
				c.silent[key] = revision
			default:
				return "", fmt.Errorf("the apiserver that writes %q reaches etcd without a replica on this database, and would be left behind; "+
					"make its --etcd-servers name only the replicas, or stop it, and run this again", key)
			}
		}
	}
}

// readAnnouncements returns the keys by which apiservers announce themselves, with their revisions. It reads the replicas again afterwards.
func (c *cutoverChecks) readAnnouncements(ctx context.Context, directories sets.Set[string]) (map[string]int64, error) {
	announcements := map[string]int64{}
	for directory := range directories {
		revisions, err := c.etcd.ModRevisions(ctx, directory)
		if err != nil {
			return nil, err
		}
		maps.Copy(announcements, revisions)
	}
	return announcements, c.readReplicas(ctx)
}

func (c *cutoverChecks) isExplained(key string, revision int64) bool {
	return c.silent[key] == revision || slices.ContainsFunc(c.replicas, func(replica engine.Replica) bool { return replica.Passed[key] >= revision })
}

// describeApiservers names them by their addresses if they announce those, and otherwise by their identities.
func (c *cutoverChecks) describeApiservers(announcements map[string]int64) string {
	addresses, identities := sets.New[string](), sets.New[string]()
	for key, revision := range announcements {
		if address, isAddress := kubekeys.ApiserverAddress(key); isAddress {
			addresses.Insert(address)
		} else if !kubekeys.AnnouncesApiserver(key) && c.silent[key] != revision {
			identities.Insert(key[strings.LastIndexByte(key, '/')+1:])
		}
	}
	names := addresses
	if len(identities) > len(addresses) {
		names = identities
	}
	if len(names) == 0 {
		return "none has announced itself"
	}
	return fmt.Sprintf("%s through the replicas (%s), and none straight to etcd", english.Plural(len(names), "goes", "go"), listed(sets.List(names)))
}
