// Package clusters tells a command which clusters an inspected prefix contains, and whether it names exactly one.
package clusters

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Exists reports whether the prefix has objects, or is or was a cluster's.
func Exists(ctx context.Context, i *engine.Inspection) (bool, error) {
	first, err := i.Present.First(ctx, table.Prefix(i.Prefix))
	return first != nil || i.Record().State != engine.Vacant, err
}

// List returns the clusters that overlap the prefix, in order, with or without a stored
// record. Keys that belong to none count under their first segment, as vacant.
func List(ctx context.Context, i *engine.Inspection) ([]engine.Record, error) {
	return list(ctx, i, slices.DeleteFunc(i.Reserved(), func(r engine.Record) bool { return !r.IsCluster() }))
}

func list(ctx context.Context, i *engine.Inspection, recorded []engine.Record) ([]engine.Record, error) {
	found := map[string]engine.Record{}
	for _, r := range recorded {
		found[r.Prefix] = r
	}
	for rest := table.Prefix(i.Prefix); ; {
		first, err := i.Present.First(ctx, rest)
		if err != nil || first == nil {
			return slices.SortedFunc(maps.Values(found), func(a, b engine.Record) int { return strings.Compare(a.Prefix, b.Prefix) }), err
		}
		next := engine.Record{State: engine.Serving}
		if next.Prefix, err = i.ClusterOf(ctx, recorded, first.Key); err != nil {
			return nil, err
		}
		rest.Start = table.Prefix(next.Prefix).End
		if next.Prefix == "" {
			next.State = engine.Vacant
			if next.Prefix, rest.Start, err = skipLooseKeys(ctx, i, first.Key); err != nil {
				return nil, err
			}
		}
		if _, known := found[next.Prefix]; !known {
			found[next.Prefix] = next
		}
	}
}

// skipLooseKeys returns the first segment of a key that is in no cluster, and the next key that may be in one.
func skipLooseKeys(ctx context.Context, i *engine.Inspection, key string) (segment, next string, err error) {
	if table.FirstSegment(key) == "" {
		return "/", table.Single(key).End, nil
	}
	segment = table.TenantPrefix(table.FirstSegment(key))
	rest := table.Prefix(segment).After(key)
	for row, err := range i.Present.Rows(ctx, rest) {
		if err != nil || kubekeys.ClusterByKey(row.Key) != "" {
			return segment, row.Key, err
		}
	}
	return segment, rest.End, nil
}

// ServedPrefix returns where in the inspected tenant its apiservers keep their keys, or else where they would by default.
func ServedPrefix(ctx context.Context, i *engine.Inspection) (string, error) {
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
	found, err := i.ClusterOf(ctx, nil, first.Key)
	if !strings.HasPrefix(found, i.Prefix) {
		return otherwise, err
	}
	return found, err
}

// TenantNames returns those of the tenants that are in use, and every first segment of a key that could be one's, in order.
// other is the first key that no tenant could have, or "". The inspection must be of every key.
func TenantNames(ctx context.Context, i *engine.Inspection) (names []string, other string, err error) {
	found := sets.New[string]()
	for _, r := range i.Records() {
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
		if engine.CheckTenantName(name) == nil {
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
func CheckWhole(ctx context.Context, i *engine.Inspection) error {
	return checkWhole(ctx, i, i.Reserved())
}

// CheckServed is CheckWhole for the prefix that apiservers use or used, which may lie within a tenant's.
func CheckServed(ctx context.Context, i *engine.Inspection) error {
	return checkWhole(ctx, i, slices.DeleteFunc(i.Reserved(), func(r engine.Record) bool { return r.Tenant }))
}

func checkWhole(ctx context.Context, i *engine.Inspection, recorded []engine.Record) error {
	around, err := i.ClusterOf(ctx, recorded, i.Prefix)
	if err != nil {
		return err
	}
	if around != "" && around != i.Prefix {
		return fmt.Errorf("%s is only a part of the cluster %s", i.Prefix, around)
	}
	clusters, err := list(ctx, i, recorded)
	for _, inner := range clusters {
		if len(inner.Prefix) > len(i.Prefix) {
			return errContains(i.Prefix, inner.Prefix)
		}
	}
	return err
}

// CheckOwn refuses a row which shows that a cluster without a record was stored inside the inspected one.
func CheckOwn(i *engine.Inspection, row *table.Row) error {
	if inner := kubekeys.ClusterProvenBy(row.Key, row.Value); len(inner) > len(i.Prefix) && !i.Record().Tenant {
		return errContains(i.Prefix, inner)
	}
	return nil
}

func errContains(prefix, inner string) error {
	return fmt.Errorf("%s contains the cluster %q; name one cluster at a time, by its own prefix", prefix, inner)
}
