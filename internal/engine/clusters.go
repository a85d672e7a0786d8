package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/table"
)

// This file says which cluster a key belongs to, and keeps clusters from overlapping.
//
// A cluster gets its record when a server starts on it, or when its Namespace "default" is written.
// Data may be older than that, or come from a file, so a prefix with a built-in Namespace counts too.

// ErrOverlap refuses what would make one cluster inside another.
var ErrOverlap = errors.New("the prefixes of two clusters cannot overlap")

// clusterOf returns the prefix of the narrowest cluster that contains a key or a prefix, or "".
func (i *Inspection) clusterOf(ctx context.Context, recorded records, key string) (string, error) {
	found := ""
	for _, r := range recorded.above(key) {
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
	return i.clusterOf(ctx, i.others().where(Record.IsCluster), i.Prefix)
}

// CheckApart refuses new clusters, at the prefix or within it, that would overlap one which is there.
// A dropped cluster counts, as it can come back. Whatever lies within a tenant is the tenant's own.
func (i *Inspection) CheckApart(ctx context.Context, clusters ...string) error {
	around, err := i.Around(ctx)
	if err != nil || around == i.Prefix {
		return err
	}
	existing := i.others().reserving()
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

// Clusters returns those that overlap the prefix, in order, with or without a stored
// record. Keys that belong to none count under their first segment, as vacant.
func (i *Inspection) Clusters(ctx context.Context) ([]Record, error) {
	return i.clusters(ctx, i.records.where(Record.IsCluster))
}

func (i *Inspection) clusters(ctx context.Context, recorded records) ([]Record, error) {
	found := map[string]Record{}
	for _, r := range recorded {
		found[r.Prefix] = r
	}
	for rest := table.Prefix(i.Prefix); ; {
		first, err := i.Present.First(ctx, rest)
		if err != nil || first == nil {
			return slices.SortedFunc(maps.Values(found), func(a, b Record) int { return strings.Compare(a.Prefix, b.Prefix) }), err
		}
		next := Record{State: Serving}
		if next.Prefix, err = i.clusterOf(ctx, recorded, first.Key); err != nil {
			return nil, err
		}
		rest.Start = next.keys().End
		if next.Prefix == "" {
			next.State = Vacant
			if next.Prefix, rest.Start, err = i.skipLooseKeys(ctx, first.Key); err != nil {
				return nil, err
			}
		}
		if _, known := found[next.Prefix]; !known {
			found[next.Prefix] = next
		}
	}
}

// skipLooseKeys returns the first segment of a key that is in no cluster, and the next key that may be in one.
func (i *Inspection) skipLooseKeys(ctx context.Context, key string) (segment, next string, err error) {
	directories := directoriesOf(key, 0)
	if len(directories) < 2 {
		return "/", table.Single(key).End, nil
	}
	rest := table.Prefix(directories[1]).After(key)
	for row, err := range i.Present.Rows(ctx, rest) {
		if err != nil || kubekeys.ClusterByKey(row.Key) != "" {
			return directories[1], row.Key, err
		}
	}
	return directories[1], rest.End, nil
}

// ServedPrefix returns where in the inspected tenant its apiservers keep their keys, or else where they would by default.
func (i *Inspection) ServedPrefix(ctx context.Context) (string, error) {
	usual, otherwise := i.Prefix+"registry/", i.Prefix
	if i.Record().OwnKeys {
		usual = i.Keyspace().Stored("/registry/")
		otherwise = usual
	}
	if first, err := i.Present.First(ctx, table.Prefix(usual)); err != nil || first != nil {
		return usual, err
	}
	first, err := i.Present.First(ctx, table.Prefix(i.Prefix))
	if err != nil || first == nil {
		return otherwise, err
	}
	found, err := i.clusterOf(ctx, nil, first.Key)
	if !strings.HasPrefix(found, i.Prefix) {
		return otherwise, err
	}
	return found, err
}

// TenantNames returns those of the tenants that are in use, and every first segment of a key that could be one's, in order.
// other is the first key that no tenant could have, or "". The inspection must be of every key.
func (i *Inspection) TenantNames(ctx context.Context) (names []string, other string, err error) {
	found := sets.New[string]()
	for _, r := range i.records {
		if r.Tenant && r.IsCluster() {
			found.Insert(r.TenantName())
		}
	}
	for rest := table.Prefix(i.Prefix); ; {
		first, err := i.Present.First(ctx, rest)
		if err != nil || first == nil {
			return sets.List(found), other, err
		}
		name := table.FirstSegment(first.Key)
		if CheckTenantName(name) == nil {
			found.Insert(name)
		} else {
			other = cmp.Or(other, first.Key)
		}
		rest = rest.After(first.Key)
		if name != "" {
			rest.Start = table.Prefix(table.TenantPrefix(name)).End
		}
	}
}

// CheckWhole refuses a prefix that is only a part of a cluster, or that contains one.
func (i *Inspection) CheckWhole(ctx context.Context) error {
	return i.checkWhole(ctx, i.records.reserving())
}

// CheckServed is CheckWhole for the prefix that apiservers use or used, which may lie within a tenant's.
func (i *Inspection) CheckServed(ctx context.Context) error {
	return i.checkWhole(ctx, i.records.reserving().where(func(r Record) bool { return !r.Tenant }))
}

func (i *Inspection) checkWhole(ctx context.Context, recorded records) error {
	around, err := i.clusterOf(ctx, recorded, i.Prefix)
	if err != nil {
		return err
	}
	if around != "" && around != i.Prefix {
		return fmt.Errorf("%s is only a part of the cluster %s", i.Prefix, around)
	}
	clusters, err := i.clusters(ctx, recorded)
	for _, inner := range clusters {
		if len(inner.Prefix) > len(i.Prefix) {
			return ErrContains(i.Prefix, inner.Prefix)
		}
	}
	return err
}

// ErrContains refuses a command that was aimed at more than one cluster.
func ErrContains(prefix, inner string) error {
	return fmt.Errorf("%s contains the cluster %q; name one cluster at a time, by its own prefix", prefix, inner)
}
