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
// A cluster gets its record when a server starts on it, or when a row that only kube-apiserver writes is stored.
// Data may be older than that, or come from a file, so a prefix with the built-in keys counts too.
//
// Two kinds of prefix lie inside a cluster as a part of it, and so overlap nothing: any within a
// tenant, and that of an aggregated apiserver, which kubekeys.IsGroupIn recognises.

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
	var builtIn []string
	for _, directory := range directoriesOf(key, 0) {
		if len(directory) > len(found) {
			builtIn = append(builtIn, kubekeys.BuiltInKeys(directory)...)
		}
	}
	if builtIn == nil {
		return found, nil
	}
	rows, err := i.engine.store.RowsAt(ctx, i.Present.Timestamp(), slices.Clone(builtIn), "clusters")
	for _, key := range builtIn {
		if row := rowOf(rows, key); row != nil {
			// A Namespace may be encrypted. Then only its key tells, and the widest prefix wins.
			found = cmp.Or(kubekeys.ClusterProvenBy(key, row.Value), found, kubekeys.ClusterByKey(key))
		}
	}
	return found, err
}

// Around returns the cluster that contains the prefix, or "". It ignores the prefix's own
// record, so it returns the prefix itself only if that has the built-in keys.
func (i *Inspection) Around(ctx context.Context) (string, error) {
	return i.ClusterOf(ctx, i.records.except(i.Prefix).where(Record.IsCluster), i.Prefix)
}

// Reserved returns the records that keep other clusters off their prefix: those in use, and those
// dropped, which can come back. It leaves out those that are only a part of a cluster around them.
func (i *Inspection) Reserved() (reserved []Record) {
	var outer *Record
	for _, r := range i.records {
		inside := outer != nil && strings.HasPrefix(r.Prefix, outer.Prefix)
		switch {
		case r.State == Vacant:
		case !inside:
			reserved, outer = append(reserved, r), &r
		case r.State == Serving && (outer.Tenant || kubekeys.IsGroupIn(outer.Prefix, r.Prefix)):
		case r.State == Dropped && outer.IsCluster():
		default:
			reserved = append(reserved, r)
		}
	}
	return reserved
}

// overlapping returns the other clusters around and within the prefix, unless that is a cluster already.
// Of those within it that have no record, it finds only the one with the first key.
func (i *Inspection) overlapping(ctx context.Context) (others records, err error) {
	around, err := i.Around(ctx)
	if err != nil || around == i.Prefix {
		return nil, err
	}
	for _, r := range records(i.Reserved()).except(i.Prefix) {
		// An aggregated apiserver that has started first is no cluster, as it has none of the built-in keys.
		if r.State == Serving && kubekeys.IsGroupIn(i.Prefix, r.Prefix) {
			if shown, err := i.ClusterOf(ctx, nil, r.Prefix); err != nil {
				return nil, err
			} else if shown != r.Prefix {
				continue
			}
		}
		others = append(others, r)
	}
	first, err := i.Present.First(ctx, table.Prefix(i.Prefix))
	within := ""
	if first != nil {
		within, err = i.ClusterOf(ctx, nil, first.Key)
	}
	for _, prefix := range []string{around, within} {
		// A tenant named "namespaces" could make the root look like a cluster.
		if len(prefix) > len("/") && prefix != i.Prefix && others.at(prefix).State == Vacant {
			others = append(others, Record{Prefix: prefix, State: Serving})
		}
	}
	return others, err
}

// CheckApart refuses new clusters, at the prefix or within it, that would overlap one which is there.
func (i *Inspection) CheckApart(ctx context.Context, clusters ...string) error {
	others, err := i.overlapping(ctx)
	return cmp.Or(err, others.refuseOverlap(clusters...))
}

// checkNewRecord is CheckApart for the prefix's own next record.
func (i *Inspection) checkNewRecord(ctx context.Context, r Record) error {
	others, err := i.overlapping(ctx)
	if len(others) == 1 && others[0].State == Serving {
		// Apiservers with the prefix /blue/registry can become the tenant blue.
		takesIn := r.Tenant && strings.HasPrefix(others[0].Prefix, r.Prefix)
		// An aggregated apiserver needs a record of its own only if its cluster has none.
		aggregated := others[0].written == 0 && kubekeys.IsGroupIn(others[0].Prefix, r.Prefix)
		if takesIn || aggregated {
			return err
		}
	}
	return cmp.Or(err, others.refuseOverlap(r.Prefix))
}

func (rs records) refuseOverlap(clusters ...string) error {
	for _, other := range rs {
		for _, cluster := range clusters {
			inside, around := strings.HasPrefix(cluster, other.Prefix), strings.HasPrefix(other.Prefix, cluster)
			switch {
			case !inside && !around, inside && other.Tenant, slices.Contains(clusters, other.Prefix):
			case inside:
				return fmt.Errorf("%w, and %s lies inside the cluster %s; choose another prefix", ErrOverlap, cluster, other.Prefix)
			default:
				return fmt.Errorf("%w, and %s contains the cluster %s, which is %s; choose another prefix", ErrOverlap, cluster, other.Prefix, other.State)
			}
		}
	}
	return nil
}
