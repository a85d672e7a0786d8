package transfer

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdfile"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Backup is an export or a snapshot of etcd, which is read where it lies.
type Backup struct {
	*etcdfile.Reader
	manifest manifest
	// clusters reads every key, and so only once.
	clusters func() []BackupCluster
}

// NewBackup reads what an export says of itself. The caller still closes the file.
func NewBackup(file *etcdfile.Reader) (*Backup, error) {
	m, err := readManifest(file)
	b := &Backup{Reader: file, manifest: m}
	b.clusters = sync.OnceValue(b.findClusters)
	return b, err
}

// IsExport reports whether spannerstore wrote the file.
func (b *Backup) IsExport() bool { return b.manifest.ours }

// At returns the revision of the database that was exported, or zero if the file does not say.
func (b *Backup) At() revision.Revision { return b.manifest.At }

// Time returns when the keys were as the file has them. It is zero for a snapshot of etcd, which records no time.
func (b *Backup) Time() time.Time {
	switch {
	case b.At() != 0:
		return b.At().Timestamp().Time()
	case b.IsExport():
		return revision.Revision(b.Revision()).Timestamp().Time()
	default:
		return time.Time{}
	}
}

// Tenants returns the settings that the file has.
func (b *Backup) Tenants() []engine.Saved { return tenantsAmong(b.manifest.Records) }

// BackupCluster is a prefix under which apiservers kept their keys.
type BackupCluster struct {
	// Prefix is as the file's keys have it, and Stored as the exported database had it. Stored is empty if the file does not say.
	Prefix, Stored string
	// Certain is false for a prefix that only the shape of its keys suggests.
	Certain bool
}

// Clusters returns those that have keys in the file, in order. Every key of the form /a/b lies in one.
func (b *Backup) Clusters() []BackupCluster { return slices.Clone(b.clusters()) }

// Prefixes returns those of Clusters.
func (b *Backup) Prefixes() (prefixes []string) {
	for _, cluster := range b.clusters() {
		prefixes = append(prefixes, cluster.Prefix)
	}
	return prefixes
}

func (b *Backup) findClusters() (clusters []BackupCluster) {
	certain, guessed := map[string]bool{}, map[string]bool{}
	for _, saved := range b.manifest.Records {
		if prefix := b.manifest.inFile(saved); !saved.Tenant && strings.HasPrefix(saved.Prefix, b.manifest.Exported) && b.Has(prefix) {
			certain[prefix] = true
		}
	}
	for key := range b.Keys(clusterKeys) {
		if prefix := kubekeys.ClusterByKey(key); prefix != "" {
			certain[prefix] = certain[prefix] || kubekeys.ClusterProvenBy(key, nil) != ""
		}
		guessed[kubekeys.UsualPrefix(key)] = true
	}
	for _, prefix := range slices.Sorted(maps.Keys(certain)) {
		// A ConfigMap can have a key that ends like a Namespace's.
		inside := len(clusters) > 0 && strings.HasPrefix(prefix, clusters[len(clusters)-1].Prefix)
		if certain[prefix] || !inside {
			clusters = append(clusters, BackupCluster{prefix, b.manifest.stored(prefix), true})
		}
	}
	known := slices.Clone(clusters)
	for prefix := range guessed {
		covered := func(c BackupCluster) bool { return strings.HasPrefix(prefix, c.Prefix) }
		if prefix != "" && !slices.ContainsFunc(known, covered) && b.hasOutside(prefix, known) {
			clusters = append(clusters, BackupCluster{prefix, b.manifest.stored(prefix), false})
		}
	}
	slices.SortFunc(clusters, func(a, b BackupCluster) int { return strings.Compare(a.Prefix, b.Prefix) })
	return clusters
}

// hasOutside reports whether a key under a prefix lies in none of some clusters, which are in order.
func (b *Backup) hasOutside(prefix string, clusters []BackupCluster) bool {
	rest := table.Prefix(prefix)
	for _, cluster := range clusters {
		if keys := table.Prefix(cluster.Prefix); rest.Contains(keys.Start) {
			if b.hasKeyIn(table.Range{Start: rest.Start, End: keys.Start}) {
				return true
			}
			rest.Start = keys.End
		}
	}
	return b.hasKeyIn(rest)
}

// Has reports whether the file has a key under a prefix.
func (b *Backup) Has(prefix string) bool { return b.hasKeyIn(table.Prefix(prefix)) }

func (b *Backup) hasKeyIn(keys table.Range) bool {
	for range b.Keys(keys) {
		return true
	}
	return false
}

// Tenant returns the name of the tenant that had the cluster, or would have if it was one's.
func (c BackupCluster) Tenant() string {
	if c.Stored != "" {
		return table.FirstSegment(c.Stored)
	}
	return table.FirstSegment(c.Prefix)
}

// Renamed is some of a backup's keys, under another prefix.
type Renamed struct {
	backup *Backup
	keys   selection
}

// Renamed returns the keys under from, with to in its place.
func (b *Backup) Renamed(from, to string) Renamed { return Renamed{b, moving(from, to)} }

// Rows is that of the file, for a range of the new names.
func (r Renamed) Rows(ctx context.Context, keys table.Range) iter.Seq2[table.Row, error] {
	return func(yield func(table.Row, error) bool) {
		if keys = keys.Within(table.Prefix(r.keys.to)); keys.Empty() {
			return
		}
		inFile := table.Range{Start: r.keys.original(keys.Start), End: table.Prefix(r.keys.from).End}
		for row, err := range r.backup.Rows(ctx, inFile) {
			row.Key = r.keys.rename(row.Key)
			if err == nil && !keys.Contains(row.Key) || !yield(row, err) {
				return
			}
		}
	}
}

// CheckImportable refuses a row that the database could not store.
func CheckImportable(row table.Row) error {
	_, err := selection{}.admit(row)
	return err
}

// checkWritten reads back a file that an export has written.
func checkWritten(ctx context.Context, path string, want Contents, options ExportOptions) error {
	file, err := etcdfile.Open(ctx, path, options.Progress)
	if err != nil {
		return err
	}
	defer file.Close()
	options.Progress.Begin("verifying", want.Objects)
	found := newTally()
	for row, err := range file.Rows(ctx, table.Range{}) {
		if err != nil {
			return err
		}
		found.add(row.Key, row.Value)
		options.Progress.Advance(1)
	}
	if found.contents() != want || !file.Checksummed() {
		return fmt.Errorf("it does not read back as it was written: it has %d objects of %d", found.objects, want.Objects)
	}
	return nil
}
