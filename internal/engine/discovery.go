package engine

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// landmarks are keys that every kube-apiserver creates under its prefix. They tell a cluster that has no record yet.
var landmarks = []string{"namespaces/default", "namespaces/kube-system"}

// namespaceStarts begin a stored Namespace, in protobuf and in JSON, and no other object.
var namespaceStarts = []string{"k8s\x00\n\x0f\n\x02v1\x12\tNamespace", `{"kind":"Namespace","apiVersion":"v1"`}

// Landmarks returns the keys that a cluster with a prefix would have.
func Landmarks(prefix string) (keys []string) {
	for _, landmark := range landmarks {
		keys = append(keys, prefix+landmark)
	}
	return keys
}

// MarkedBy returns the prefix of which a key would be a landmark, or "".
func MarkedBy(key string) string {
	for _, landmark := range landmarks {
		if prefix, found := strings.CutSuffix(key, "/"+landmark); found {
			return prefix + "/"
		}
	}
	return ""
}

// provenBy returns the prefix of the cluster that a row proves, or "". Its key is not
// enough, as a ConfigMap in a namespace "namespaces" can have one that ends like a landmark.
func provenBy(row *table.Row) string {
	if slices.ContainsFunc(namespaceStarts, func(start string) bool { return bytes.HasPrefix(row.Value, []byte(start)) }) {
		return MarkedBy(row.Key)
	}
	return ""
}

// landmarkAbove returns the narrowest directory of key that is proven to be a cluster.
// Namespaces may be encrypted, so otherwise it is the widest that has a landmark, or "".
func (e *Engine) landmarkAbove(ctx context.Context, at revision.Timestamp, key string) (string, error) {
	var keys []string
	for _, directory := range directoriesOf(key, 0) {
		keys = append(keys, Landmarks(directory)...)
	}
	rows, err := e.store.RowsAt(ctx, at, slices.Clone(keys), "clusters")
	found := ""
	for _, key := range keys {
		if row := rowOf(rows, key); row != nil {
			found = cmp.Or(provenBy(row), found, MarkedBy(key))
		}
	}
	return found, err
}

// around returns the prefix of the cluster that holds a key or a prefix, or "".
func (i *Inspection) around(ctx context.Context, recorded records, key string) (string, error) {
	if above := recorded.above(key); len(above) > 0 {
		return above[len(above)-1].Prefix, nil
	}
	return i.engine.landmarkAbove(ctx, i.Present.Timestamp(), key)
}

// Around returns the cluster that holds the prefix, going by all but its own record, or "".
func (i *Inspection) Around(ctx context.Context) (string, error) {
	return i.around(ctx, i.records.where(func(r Record) bool { return r.Prefix != i.Prefix && r.IsCluster() }), i.Prefix)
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
		if next.Prefix, err = i.around(ctx, recorded, first.Key); err != nil {
			return nil, err
		}
		rest.Start = next.keys().End
		if next.Prefix == "" {
			next.State = Vacant
			if next.Prefix, rest.Start, err = i.passLooseKeys(ctx, first.Key); err != nil {
				return nil, err
			}
		}
		if _, known := found[next.Prefix]; !known {
			found[next.Prefix] = next
		}
	}
}

// passLooseKeys returns the first segment of a key that is in no cluster, and the next key that may be in one.
func (i *Inspection) passLooseKeys(ctx context.Context, key string) (segment, next string, err error) {
	directories := directoriesOf(key, 0)
	if len(directories) < 2 {
		return "/", table.Single(key).End, nil
	}
	rest := table.Prefix(directories[1]).After(key)
	for row, err := range i.Present.Rows(ctx, rest) {
		if err != nil || MarkedBy(row.Key) != "" {
			return directories[1], row.Key, err
		}
	}
	return directories[1], rest.End, nil
}

// ServedPrefix returns where in the inspected tenant its apiservers keep their keys, or else where they would by default.
func (i *Inspection) ServedPrefix(ctx context.Context) (string, error) {
	usual, otherwise := i.Prefix+"registry/", i.Prefix
	if i.Record().OwnKeys {
		usual = i.Prefix + "/registry/"
		otherwise = usual
	}
	if first, err := i.Present.First(ctx, table.Prefix(usual)); err != nil || first != nil {
		return usual, err
	}
	first, err := i.Present.First(ctx, table.Prefix(i.Prefix))
	if err != nil || first == nil {
		return otherwise, err
	}
	found, err := i.engine.landmarkAbove(ctx, i.Present.Timestamp(), first.Key)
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
			rest.Start = table.Prefix(TenantPrefix(name)).End
		}
	}
}

// Keyspace is that of the tenant within which the prefix lies, if there is one.
func (i *Inspection) Keyspace() table.Keyspace {
	for _, r := range i.records.above(i.Prefix) {
		if r.OwnKeys {
			return r.Keyspace()
		}
	}
	return ""
}

// Exists reports whether the prefix has objects, or is or was a cluster's.
func (i *Inspection) Exists(ctx context.Context) (bool, error) {
	first, err := i.Present.First(ctx, table.Prefix(i.Prefix))
	return first != nil || i.Record().State != Vacant, err
}

// CheckWhole refuses a prefix that is only a part of a cluster, or that holds another.
func (i *Inspection) CheckWhole(ctx context.Context) error {
	return i.checkWhole(ctx, i.records.where(Record.IsCluster))
}

// CheckServed is CheckWhole for the prefix that apiservers use or used, which may lie within a tenant's.
func (i *Inspection) CheckServed(ctx context.Context) error {
	recorded := i.Record().State != Vacant
	return i.checkWhole(ctx, i.records.where(func(r Record) bool {
		// A dropped cluster counts, until one around it is in use.
		dropped := r.State == Dropped && (len(r.Prefix) <= len(i.Prefix) || !recorded)
		return !r.Tenant && (r.IsCluster() || dropped)
	}))
}

func (i *Inspection) checkWhole(ctx context.Context, recorded records) error {
	around, err := i.around(ctx, recorded, i.Prefix)
	if err != nil {
		return err
	}
	if around != "" && around != i.Prefix {
		return fmt.Errorf("%s is only a part of the cluster %s", i.Prefix, around)
	}
	clusters, err := i.clusters(ctx, recorded)
	for _, inner := range clusters {
		if len(inner.Prefix) > len(i.Prefix) {
			return i.holds(inner.Prefix)
		}
	}
	return err
}

// CheckOwn refuses a row that proves another cluster, which has no record yet, to lie within the prefix.
func (i *Inspection) CheckOwn(row *table.Row) error {
	if inner := provenBy(row); len(inner) > len(i.Prefix) && !i.Record().Tenant {
		return i.holds(inner)
	}
	return nil
}

func (i *Inspection) holds(inner string) error {
	return fmt.Errorf("%s holds the cluster %q; name one cluster at a time, by its own prefix", i.Prefix, inner)
}
