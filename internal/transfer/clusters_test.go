package transfer

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/table"
)

// cluster returns what an apiserver would have under prefix, in key order.
func cluster(prefix string, configMaps int) []Entry {
	return append(numbered(prefix, configMaps, 50), Entry{Key: prefix + "namespaces/kube-system", Value: []byte("namespace")})
}

func renamed(entries []Entry, to string) []Entry {
	entries = slices.Clone(entries)
	for i := range entries {
		entries[i].Key = strings.Replace(entries[i].Key, registry.Prefix, to, 1)
	}
	return entries
}

func TestClustersAreFoundWithAllTheirKeys(t *testing.T) {
	store := newFakeStore(t)
	loose := []Entry{{Key: "/top"}, {Key: "/tenants/notes/a"}, {Key: "/tenants/readme"}, {Key: "\x01floor/tenant"}}
	for i := range 3 * mostProbes {
		loose = append(loose, Entry{Key: fmt.Sprint("/bootstrap/", i)})
	}
	fill(t, store, slices.Concat(loose, cluster("/registry/", 3), cluster("/registry2/", 1), cluster("/kubernetes.io/", 2),
		cluster("/tenants/a/", 4), cluster("/tenants/p/", 5)))
	database, err := store.Latest(t.Context())
	require.NoError(t, err)
	clusters, err := Clusters(t.Context(), store, database)
	require.NoError(t, err)

	objects := map[string]int64{}
	for _, cluster := range clusters {
		for _, keys := range cluster.Keys {
			count, err := database.Count(t.Context(), keys)
			require.NoError(t, err)
			objects[cluster.Prefix] += count
		}
	}
	require.Equal(t, map[string]int64{
		"/registry/": 4, "/registry2/": 2, "/kubernetes.io/": 3, "/tenants/a/": 5, "/tenants/p/": 6,
		"/tenants/": 2, "/bootstrap/": 3 * mostProbes, "/": 1,
	}, objects)
}

func TestImportsOfTwoClustersLeaveEachOtherAndAThirdAlone(t *testing.T) {
	ctx, store := t.Context(), newFakeStore(t)
	running, entries := cluster("/running/", 1), cluster("/registry/", flushWrites)
	fill(t, store, running)
	held, source := heads(t, store).Revision, sourceOf(t, entries)
	importTo := func(to string, interrupted bool) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		options := ImportOptions{Prefix: "/registry/", To: to, Progress: Silent{}}
		if interrupted {
			options.Progress = &hook{phase: "writing", after: 1, run: cancel}
		}
		_, err := Import(ctx, store, source, options)
		return err
	}
	require.ErrorIs(t, importTo("/a/", true), context.Canceled)
	require.ErrorIs(t, importTo("/b/", true), context.Canceled)
	state := heads(t, store)
	require.True(t, state.Importing("/a/") && state.Importing("/b/"))
	require.False(t, state.Importing("/running/"))
	require.True(t, strings.HasPrefix(string(state.Import.Value), "/a/\n"), "the first release's --abort empties the prefix that it finds here")

	require.ErrorContains(t, importTo("/b/inner/", false), "finish it with --prefix /registry/ --to /b/")
	require.NoError(t, importTo("/c/", false))
	_, err := ExportTo(ctx, store, io.Discard, ExportOptions{Prefix: "/running/", Progress: Silent{}})
	require.NoError(t, err)
	_, err = ExportTo(ctx, store, io.Discard, ExportOptions{Prefix: "/b/", Progress: Silent{}})
	require.ErrorContains(t, err, "import into /b/ is unfinished")

	_, err = Abort(ctx, store, "/", Silent{})
	require.ErrorContains(t, err, "imports into /a/ and /b/ are unfinished")
	_, err = Abort(ctx, store, "/a/", Silent{})
	require.NoError(t, err)
	require.NoError(t, importTo("/b/", false))

	require.Equal(t, sorted(running, renamed(entries, "/b/"), renamed(entries, "/c/")), stored(t, store))
	state = heads(t, store)
	require.Empty(t, state.Imports)
	require.Zero(t, state.Reset, "a reset ends every watch")
	require.True(t, state.Serves(held, table.Prefix("/running/")))
	require.False(t, state.Serves(held, table.Prefix("/b/")))
	require.Greater(t, int64(state.Floor), source.Revision(), "the first release, too, must refuse etcd's revisions")
}

func TestImportOfEverythingClaimsOnlyWhatTheSourceHas(t *testing.T) {
	store, entries := newFakeStore(t), cluster("/registry/", 2)
	fill(t, store, cluster("/running/", 1))
	_, err := Import(t.Context(), store, sourceOf(t, entries), ImportOptions{Prefix: "/", Progress: &hook{phase: "verifying", run: func() {
		require.False(t, heads(t, store).Importing("/running/"))
	}}})
	require.NoError(t, err)
	require.Equal(t, entries, storedUnder(t, store, "/registry/"))

	store, entries = newFakeStore(t), sorted(entries, []Entry{{Key: "/token", Value: []byte("outside")}})
	_, err = Import(t.Context(), store, sourceOf(t, entries), everything)
	require.NoError(t, err)
	require.Equal(t, entries, stored(t, store))
	require.NotZero(t, heads(t, store).Reset, "alone in the database, it uses what every release obeys")
}

func TestCiphertextBoundToItsKeyIsNotRenamed(t *testing.T) {
	for provider, moves := range map[string]bool{"aescbc:v1": true, "secretbox:v1": true, "aesgcm:v1": false, "kms:v1": false, "kms:v2": false, "future:v1": false} {
		entries := append(cluster("/registry/", flushWrites), Entry{Key: "/registry/secrets/default/last", Value: []byte("k8s:enc:" + provider + ":key:\x00")})
		source, store := sourceOf(t, entries), newFakeStore(t)
		_, err := Import(t.Context(), store, source, ImportOptions{Prefix: "/registry/", To: "/team-a/", Progress: Silent{}})
		if moves {
			require.NoError(t, err)
			require.Equal(t, renamed(entries, "/team-a/"), stored(t, store))
			continue
		}
		require.ErrorContains(t, err, `cannot move "/registry/secrets/default/last"`, provider)
		require.Zero(t, heads(t, store).Revision, "nothing may have been written")
		_, err = Import(t.Context(), store, source, ImportOptions{Prefix: "/registry/", To: "/registry/", Progress: Silent{}})
		require.NoError(t, err)
	}
}
