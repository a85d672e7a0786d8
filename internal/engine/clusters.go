package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/table"
)

// This file says which cluster a key belongs to, and keeps clusters from overlapping.
//
// A cluster gets its record when a server starts on it, or when one of its Namespaces is written.
// Data may be older than that, or come from a file, so a prefix with a built-in Namespace counts too.

// ErrOverlap refuses what would make one cluster inside another.
var ErrOverlap = errors.New("the prefixes of two clusters cannot overlap")

// ClusterOf returns the prefix of the narrowest cluster that contains a key or a prefix, or "". Of the records, it goes by those given.
func (i *Inspection) ClusterOf(ctx context.Context, recorded []Record, key string) (string, error) {
	found := ""
	for _, r := range records(recorded).above(key) {
		if r.Tenant {
			return r.Prefix, nil
		}
		found = r.Prefix
	}
	var namespaces []string
	for _, directory := range directoriesOf(key, 0) {
		if len(directory) > len(found) {
			namespaces = append(namespaces, kubekeys.BuiltInNamespaces(directory)...)
		}
	}
	if namespaces == nil {
		return found, nil
	}
	rows, err := i.engine.store.RowsAt(ctx, i.Present.Timestamp(), slices.Clone(namespaces), "clusters")
	for _, key := range namespaces {
		if row := rowOf(rows, key); row != nil {
			// A Namespace may be encrypted. Then only its key tells, and the widest prefix wins.
			found = cmp.Or(kubekeys.ClusterByNamespace(key, row.Value), found, kubekeys.ClusterByKey(key))
		}
	}
	return found, err
}

// Around returns the cluster that contains the prefix, or "". It ignores the prefix's own
// record, so it returns the prefix itself only if that has a built-in Namespace.
func (i *Inspection) Around(ctx context.Context) (string, error) {
	return i.ClusterOf(ctx, i.records.except(i.Prefix).where(Record.IsCluster), i.Prefix)
}

// Reserved returns the records that keep other clusters off their prefix: those in use, and
// those dropped, which can come back. A dropped one gives way to a cluster that is around it already.
func (i *Inspection) Reserved() []Record {
	return i.records.where(func(r Record) bool {
		return r.IsCluster() || r.State == Dropped && !slices.ContainsFunc(i.records.above(r.Prefix), Record.IsCluster)
	})
}

// CheckApart refuses new clusters, at the prefix or within it, that would overlap one which is there.
// Whatever lies within a tenant is the tenant's own.
func (i *Inspection) CheckApart(ctx context.Context, clusters ...string) error {
	around, err := i.Around(ctx)
	if err != nil || around == i.Prefix {
		return err
	}
	existing := records(i.Reserved()).except(i.Prefix)
	if around != "" && existing.at(around).State == Vacant {
		existing = append(existing, Record{Prefix: around, State: Serving})
	}
	for _, other := range existing {
		for _, cluster := range clusters {
			inside := strings.HasPrefix(cluster, other.Prefix)
			switch {
			case !other.keys().Overlaps(table.Prefix(cluster)), slices.Contains(clusters, other.Prefix):
			case inside && other.includes(cluster):
			case inside:
				return fmt.Errorf("%w, and %s lies inside the cluster %s; choose another prefix", ErrOverlap, cluster, other.Prefix)
			default:
				return fmt.Errorf("%w, and %s contains the cluster %s, which is %s; choose another prefix", ErrOverlap, cluster, other.Prefix, other.State)
			}
		}
	}
	return nil
}

// includes reports whether a server with a prefix, at the record's or within it, is this cluster's client and not another cluster.
func (r Record) includes(prefix string) bool {
	return prefix == r.Prefix || r.Tenant || kubekeys.IsGroupIn(r.Prefix, prefix)
}
