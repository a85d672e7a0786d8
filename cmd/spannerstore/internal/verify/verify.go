// Package verify reads all of a backup, and says what is in it and whether it would restore.
package verify

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

// mostProblems is how many keys are named.
const mostProblems = 20

// Contents are what a backup has.
type Contents struct {
	Objects  int64      `json:"objects"`
	Bytes    int64      `json:"bytes"`
	Clusters []*Cluster `json:"clusters"`
	// EncryptionKeys are those that the apiservers need.
	EncryptionKeys []*Key `json:"encryptionKeys"`
	// OtherValues counts those that are no Kubernetes objects, and that no apiserver reads.
	OtherValues int64 `json:"otherValues"`
	// Oversized counts the objects that an etcd with default flags could not write again.
	Oversized int64 `json:"oversized"`
	// Problems are what would make a restore fail, or leave the apiservers unable to read.
	Problems []string `json:"problems"`
	// Newest is the latest time at which an object says that it was written. It is looked for only in a snapshot of etcd.
	Newest time.Time `json:"-"`
}

// Cluster is the objects under one prefix.
type Cluster struct {
	Prefix    string           `json:"prefix"`
	Objects   int64            `json:"objects"`
	Bytes     int64            `json:"bytes"`
	Resources map[string]int64 `json:"resources"`
}

// Key is an encryption key, and the values that are under it.
type Key struct {
	Name      string `json:"name"`
	Objects   int64  `json:"objects"`
	Decrypted int64  `json:"decrypted"`
}

type reading struct {
	Contents
	backup  *transfer.Backup
	keyring *stored.Keyring
	keys    map[string]*Key
	// prefixes are the keys of clusters, in order.
	clusters map[string]*Cluster
	prefixes []string
	// failed counts the problems of single keys.
	failed int
	// selected is the last cluster whose catalog was needed, and remembers it.
	selected *objects.Selection
}

// Read decodes every object under a prefix, which may be empty, and with a keyring decrypts it first.
func Read(ctx context.Context, backup *transfer.Backup, prefix string, keyring *stored.Keyring, reporter progress.Reporter) (Contents, error) {
	r := &reading{
		Contents: Contents{Clusters: []*Cluster{}, Problems: []string{}},
		backup:   backup, keyring: keyring, keys: map[string]*Key{},
		clusters: map[string]*Cluster{}, prefixes: backup.Prefixes(),
	}
	for _, cluster := range r.prefixes {
		r.clusters[cluster] = &Cluster{Prefix: cluster, Resources: map[string]int64{}}
		r.Clusters = append(r.Clusters, r.clusters[cluster])
	}
	keys := table.Range{Start: prefix, End: table.Prefix(prefix).End}
	total, err := backup.Count(ctx, keys)
	if err != nil {
		return r.Contents, err
	}
	reporter.Begin("verifying", total)
	for row, err := range backup.Rows(ctx, keys) {
		if err == nil {
			err = r.add(ctx, row)
		}
		if err != nil {
			return r.Contents, err
		}
		reporter.Advance(1)
	}
	r.finish()
	return r.Contents, nil
}

func (r *reading) add(ctx context.Context, row table.Row) error {
	size := int64(len(row.Key) + len(row.Value))
	r.Objects++
	r.Bytes += size
	if table.EtcdRequestBytes(row.Key, row.Value) > table.EtcdMaxRequestBytes {
		r.Oversized++
	}
	if err := transfer.CheckImportable(row); err != nil {
		r.fail(err.Error())
	}
	cluster := r.clusters[table.Narrowest(r.prefixes, row.Key)]
	if cluster == nil {
		r.OtherValues++
		return nil
	}
	at := stored.Locate(row.Key[len(cluster.Prefix):])
	cluster.Objects++
	cluster.Bytes += size
	cluster.Resources[at.Resource.Name]++
	object := r.keyring.In(table.KeyspaceOf(cluster.Prefix)).Open(ctx, at.Resource, row.Key, row.Value)
	r.countKey(object)
	if object.Encrypted() {
		return nil
	}
	if err := object.Check(); err != nil {
		return r.addUndecoded(ctx, cluster, at.Resource, row.Key, err)
	}
	if !r.backup.IsExport() {
		r.noteTimes(object)
	}
	return nil
}

func (r *reading) countKey(object *stored.Object) {
	if object.Key == "" {
		return
	}
	key := cmp.Or(r.keys[object.Key], &Key{Name: object.Key})
	r.keys[key.Name] = key
	key.Objects++
	if !object.Encrypted() {
		key.Decrypted++
	}
}

// addUndecoded finds a problem only where an apiserver would look. Other clients of etcd keep values of their own.
func (r *reading) addUndecoded(ctx context.Context, cluster *Cluster, resource stored.Resource, key string, why error) error {
	if r.selected == nil || r.selected.Prefix != cluster.Prefix {
		r.selected = &objects.Selection{Query: objects.Query{Prefix: cluster.Prefix, File: r.backup, Keyring: r.keyring.In(table.KeyspaceOf(cluster.Prefix))}}
	}
	catalog, err := r.selected.Catalog(ctx)
	if defined := catalog[resource.Name]; defined.Kind != "" || defined.Encrypted {
		r.fail(fmt.Sprintf("no apiserver could list %s, because of %s: %v", stored.Printable(resource.Name), stored.Printable(key), why))
	} else {
		r.OtherValues++
	}
	return err
}

func (r *reading) noteTimes(object *stored.Object) {
	times := []time.Time{r.Newest, object.Meta().CreationTimestamp.Time}
	for _, entry := range object.Meta().ManagedFields {
		if entry.Time != nil {
			times = append(times, entry.Time.Time)
		}
	}
	r.Newest = slices.MaxFunc(times, time.Time.Compare).UTC()
}

func (r *reading) fail(problem string) {
	if r.failed++; r.failed <= mostProblems {
		r.Problems = append(r.Problems, problem)
	}
}

func (r *reading) finish() {
	r.Clusters = slices.DeleteFunc(r.Clusters, func(c *Cluster) bool { return c.Objects == 0 })
	r.EncryptionKeys = []*Key{}
	for _, name := range slices.Sorted(maps.Keys(r.keys)) {
		key := r.keys[name]
		r.EncryptionKeys = append(r.EncryptionKeys, key)
		if left := int(key.Objects - key.Decrypted); left > 0 && r.keyring != nil {
			r.Problems = append(r.Problems, fmt.Sprintf("the encryption configuration cannot decrypt %s under the key %s", english.Plural(left, "value", ""), name))
		}
	}
	if r.failed > mostProblems {
		r.Problems = append(r.Problems, fmt.Sprintf("%d more keys have a problem", r.failed-mostProblems))
	}
	if len(r.Clusters) == 0 {
		r.Problems = append(r.Problems, "it has no Kubernetes keys")
	}
}
