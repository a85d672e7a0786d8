// Package top measures who writes how much to a database or an etcd, and what that load costs on Spanner.
package top

import (
	"cmp"
	"context"
	"math"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/sizing"
	"github.com/spannerstore/spannerstore/internal/table"
)

// halfLife is how soon a write counts half as much in a view that goes on.
const halfLife = 10 * time.Second

// Group is a way of dividing the writes.
type Group string

// The groups.
const (
	Clusters   Group = "cluster"
	Resources  Group = "resource"
	Namespaces Group = "namespace"
	Objects    Group = "object"
	Managers   Group = "manager"
)

// Groups are all of them, from the widest.
var Groups = []Group{Clusters, Resources, Namespaces, Objects, Managers}

// Options say what a Tally counts.
type Options struct {
	// Prefixes are those of the clusters that are known, in order. Any other is guessed from its keys.
	Prefixes []string
	// Namespace, unless it is empty, is the only one that counts.
	Namespace string
	// ByBytes ranks by bytes, and not by writes.
	ByBytes bool
	// InEtcd means that the revisions do not show which writes would share a commit.
	InEtcd bool
	// Keyring may be nil.
	Keyring *stored.Keyring
}

// Tally adds up writes. Its memory does not follow the number of their keys.
type Tally struct {
	options  Options
	rankings map[Group]*ranking
	total    count
	load     sizing.Load
	seconds  float64
	// fading means that the view goes on.
	fading bool
	// latest is the revision of the last write.
	latest revision.Revision
}

// NewTally returns an empty one.
func NewTally(options Options) *Tally {
	t := &Tally{options: options, rankings: map[Group]*ranking{}}
	for _, group := range Groups {
		t.rankings[group] = &ranking{byBytes: options.ByBytes, counts: map[subject]*count{}}
	}
	return t
}

// Add takes the writes in order.
func (t *Tally) Add(ctx context.Context, write history.Change) {
	cluster := cmp.Or(table.Narrowest(t.options.Prefixes, write.Key), kubekeys.UsualPrefix(write.Key))
	c := incident.Opener{Prefix: cluster, Keyring: t.options.Keyring.In(table.KeyspaceOf(cluster))}.Open(ctx, write)
	if t.options.Namespace != "" && c.Namespace != t.options.Namespace {
		return
	}
	if write.Revision.Commit() != t.latest.Commit() {
		t.load.Commits++
	}
	t.latest = write.Revision
	t.load.AddWrites(1, float64(len(write.Previous)), float64(len(write.Value)))

	manager, at := incident.AuthorOf(c, nil).Manager, write.Revision.Timestamp().Time()
	object := t.rankings[Objects].of(subject{cluster, strings.TrimSuffix(c.Resource.Name+"/"+strings.TrimPrefix(c.Namespace+"/"+c.Name, "/"), "/")})
	idle := false
	if c.Verb() == incident.Changed && c.Before.Fields() != nil && c.After.Fields() != nil {
		differences := stored.Differences(c.Before, c.After)
		if idle = onlyTimestamps(differences, at); !idle && manager != "" {
			object.fields = cmp.Or(object.fields, &fieldHistory{})
			object.fields.add(differences, strings.Clone(manager[:min(len(manager), longestName)]), at)
		}
	}
	for _, counted := range []*count{
		&t.total, object,
		t.rankings[Clusters].of(subject{name: cmp.Or(cluster, "(none)")}),
		t.rankings[Resources].of(subject{name: c.Resource.Name}),
		t.rankings[Namespaces].of(subject{cluster, cmp.Or(c.Namespace, "(none)")}),
		t.rankings[Managers].of(subject{name: cmp.Or(manager, whyUnknown(c))}),
	} {
		counted.writes++
		counted.bytes += float64(len(write.Key) + len(write.Value))
		if idle {
			counted.onlyTimestamps++
		}
	}
}

// whyUnknown stands for the manager of a change that names none.
func whyUnknown(c incident.Change) string {
	switch {
	case c.Verb() == incident.Deleted:
		return "(deletions)"
	case c.After.Encrypted():
		return "(encrypted)"
	default:
		return "(unknown)"
	}
}

// Measure adds the writes that a source has had since it was last read.
func (t *Tally) Measure(ctx context.Context, source Source) error {
	period, err := source.Read(ctx, func(write history.Change) { t.Add(ctx, write) })
	t.seconds += period.Seconds()
	return err
}

// Fade makes the writes so far count for less, as a time has passed.
func (t *Tally) Fade(passed time.Duration) {
	factor := math.Exp2(-float64(passed) / float64(halfLife))
	t.fading = true
	t.seconds *= factor
	t.load = t.load.Times(factor)
	t.total.fade(factor)
	for _, r := range t.rankings {
		r.fade(factor)
	}
}
