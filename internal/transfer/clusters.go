package transfer

import (
	"context"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Every kube-apiserver creates these keys under its prefix.
const (
	systemNamespace  = "namespaces/kube-system"
	defaultNamespace = "namespaces/default"
)

// mostProbes bounds the search for clusters among the keys of one directory that belong to none.
const mostProbes = 100

// clusterKeys leaves out system rows, the etcd endpoint's rows and ledgers.
var clusterKeys = table.Prefix("/")

// Cluster is a key prefix that has objects.
type Cluster struct {
	Prefix string
	// Keys cover its objects, and none of another cluster that is listed.
	Keys []table.Range
}

// Clusters returns the prefixes under which an apiserver has made its namespaces.
// Any other key counts under its first segment. It reads a few rows of each, and skips the rest.
func Clusters(ctx context.Context, store *kv.Store, database *kv.Snapshot) ([]Cluster, error) {
	var clusters []Cluster
	probes := map[string]int{}
	for rest := clusterKeys; ; {
		var key string
		if _, err := database.Scan(ctx, rest, 1, func(row table.Row) error { key = row.Key; return nil }); err != nil || key == "" {
			return clusters, err
		}
		prefix, err := clusterAround(ctx, store, database, key)
		if err != nil {
			return nil, err
		}
		keys := table.Range{Start: rest.Start, End: table.Prefix(prefix).End}
		if prefix == "" {
			// The next directory at the second level may be a cluster of its own.
			above := directoriesAbove(key)
			prefix, keys.End = above[min(1, len(above)-1)], table.Single(key).End
			if probes[prefix]++; probes[prefix] > mostProbes {
				keys.End = table.Prefix(prefix).End
			} else if len(above) > 2 {
				keys.End = table.Prefix(above[2]).End
			}
		}
		rest.Start = keys.End
		i := slices.IndexFunc(clusters, func(c Cluster) bool { return c.Prefix == prefix })
		if i < 0 {
			clusters = append(clusters, Cluster{prefix, []table.Range{keys}})
		} else if last := &clusters[i].Keys[len(clusters[i].Keys)-1]; last.End == keys.Start {
			last.End = keys.End
		} else {
			clusters[i].Keys = append(clusters[i].Keys, keys)
		}
	}
}

// directoriesAbove returns the shorter prefixes of key that end in a slash, the shortest first.
func directoriesAbove(key string) []string {
	directories := []string{"/"}
	for i := 1; i < len(key)-1; i++ {
		if key[i] == '/' {
			directories = append(directories, key[:i+1])
		}
	}
	return directories
}

// clusterAround returns the widest cluster of which a key or a prefix is only a part, or "".
func clusterAround(ctx context.Context, store *kv.Store, database *kv.Snapshot, key string) (string, error) {
	if key == "/" {
		return "", nil
	}
	return firstCluster(ctx, store, database, directoriesAbove(key))
}

// firstCluster returns the first of prefixes under which an apiserver has made its namespaces, or "".
func firstCluster(ctx context.Context, store *kv.Store, database *kv.Snapshot, prefixes []string) (string, error) {
	var landmarks []string
	for _, prefix := range prefixes {
		if len(prefix+systemNamespace) <= table.MaxKeyBytes {
			landmarks = append(landmarks, prefix+systemNamespace, prefix+defaultNamespace)
		}
	}
	rows, err := store.RowsAt(ctx, database.Timestamp(), landmarks, "clusters")
	for _, landmark := range landmarks {
		if slices.ContainsFunc(rows, func(row table.Row) bool { return row.Key == landmark }) {
			return landmark[:strings.LastIndex(landmark, "namespaces/")], err
		}
	}
	return "", err
}

func holdsOtherClusters(ctx context.Context, store *kv.Store, prefix string) (bool, error) {
	own := table.Prefix(prefix)
	if before, err := hasRows(ctx, store, table.Range{Start: table.FirstClientKey, End: own.Start}); before || err != nil {
		return before, err
	}
	return hasRows(ctx, store, table.Range{Start: own.End})
}

func hasRows(ctx context.Context, store *kv.Store, keys table.Range) (bool, error) {
	database, err := store.Latest(ctx)
	if err != nil {
		return false, err
	}
	return database.Scan(ctx, keys, 1, func(table.Row) error { return kv.ErrStop })
}
