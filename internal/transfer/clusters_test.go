package transfer

import (
	"context"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
)

// cluster returns what an apiserver would have under prefix, in key order.
func cluster(prefix string, configMaps int) []table.Row {
	return append(etcdtest.Numbered(prefix, configMaps, 50), table.Row{Key: prefix + "namespaces/kube-system", Value: []byte(`{"kind":"Namespace","apiVersion":"v1"}`)})
}

func renamed(entries []table.Row, to string) []table.Row {
	entries = slices.Clone(entries)
	for i := range entries {
		entries[i].Key = strings.Replace(entries[i].Key, registry.Prefix, to, 1)
	}
	return entries
}

func TestImportsOfTwoClustersLeaveEachOtherAndAThirdAlone(t *testing.T) {
	ctx, store := t.Context(), newFakeStore(t)
	running, entries := cluster("/running/", 1), cluster("/registry/", engine.BatchWrites)
	fill(t, store, running)
	held, source := heads(t, store).Revision, sourceOf(t, entries)
	importTo := func(to string, interrupted bool) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		options := ImportOptions{Prefix: "/registry/", To: to, Progress: progress.Silent{}}
		if interrupted {
			options.Progress = &hook{phase: "writing", after: 1, run: cancel}
		}
		_, err := Import(ctx, store.Engine, source, options)
		return err
	}
	require.ErrorIs(t, importTo("/a/", true), context.Canceled)
	require.ErrorIs(t, importTo("/b/", true), context.Canceled)
	require.True(t, store.Busy("/a/") && store.Busy("/b/"))
	require.False(t, store.Busy("/running/"))

	require.ErrorContains(t, importTo("/b/inner/", false), "finish it with --prefix /registry/ --to /b/")
	require.NoError(t, importTo("/c/", false))
	_, err := ExportTo(ctx, store.Engine, io.Discard, ExportOptions{Prefix: "/running/", Progress: progress.Silent{}})
	require.NoError(t, err)
	_, err = ExportTo(ctx, store.Engine, io.Discard, ExportOptions{Prefix: "/b/", Progress: progress.Silent{}})
	require.ErrorContains(t, err, "import into /b/ is unfinished")

	_, err = Abort(ctx, store.Engine, "/", progress.Silent{})
	require.ErrorContains(t, err, "imports into /a/ and /b/ are unfinished")
	_, err = Abort(ctx, store.Engine, "/a/", progress.Silent{})
	require.NoError(t, err)
	require.NoError(t, importTo("/b/", false))

	require.Equal(t, sorted(running, renamed(entries, "/b/"), renamed(entries, "/c/")), stored(t, store))
	requireNoWork(t, store)
	require.Zero(t, heads(t, store).Reset, "a reset ends every watch")
	require.NoError(t, readAt(t, store, "/running/", held))
	require.ErrorIs(t, readAt(t, store, "/b/", held), table.ErrBelowFloor)
}

func TestImportOfEverythingClaimsOnlyWhatTheSourceHas(t *testing.T) {
	store, entries := newFakeStore(t), cluster("/registry/", 2)
	fill(t, store, cluster("/running/", 1))
	_, err := Import(t.Context(), store.Engine, sourceOf(t, entries), ImportOptions{Prefix: "/", Progress: &hook{phase: "verifying", run: func() {
		require.False(t, store.Busy("/running/"))
	}}})
	require.NoError(t, err)
	require.Equal(t, entries, storedUnder(t, store, "/registry/"))

	store, entries = newFakeStore(t), sorted(entries, []table.Row{{Key: "/token", Value: []byte("outside")}})
	_, err = Import(t.Context(), store.Engine, sourceOf(t, entries), everything)
	require.NoError(t, err)
	require.Equal(t, entries, stored(t, store))
}

func TestCiphertextBoundToItsKeyIsNotRenamed(t *testing.T) {
	for provider, moves := range map[string]bool{"aescbc:v1": true, "secretbox:v1": true, "aesgcm:v1": false, "kms:v1": false, "kms:v2": false, "future:v1": false} {
		entries := append(cluster("/registry/", engine.BatchWrites), table.Row{Key: "/registry/secrets/default/last", Value: []byte("k8s:enc:" + provider + ":key:\x00")})
		source, store := sourceOf(t, entries), newFakeStore(t)
		_, err := Import(t.Context(), store.Engine, source, ImportOptions{Prefix: "/registry/", To: "/team-a/", Progress: progress.Silent{}})
		if moves {
			require.NoError(t, err)
			require.Equal(t, renamed(entries, "/team-a/"), stored(t, store))
			continue
		}
		require.ErrorContains(t, err, `cannot move "/registry/secrets/default/last"`, provider)
		require.Zero(t, heads(t, store).Revision, "nothing may have been written")
		_, err = Import(t.Context(), store.Engine, source, ImportOptions{Prefix: "/registry/", To: "/registry/", Progress: progress.Silent{}})
		require.NoError(t, err)
	}
}

func TestImportPutsNoClusterInsideOrAroundAnother(t *testing.T) {
	store, source := newFakeStore(t), sourceOf(t, cluster("/registry/", 1))
	fill(t, store, cluster("/running/", 1))
	require.NoError(t, store.Engine.Cluster("/team/empty/").Enter(t.Context()))
	fill(t, store, cluster("/org/x/", 1))
	before := heads(t, store).Revision
	for to, want := range map[string]string{"/org/": "contains the cluster /org/x/", "/running/inner/": "lies inside the cluster /running/", "/team/": "contains the cluster /team/empty/"} {
		_, err := Import(t.Context(), store.Engine, source, ImportOptions{To: to, Confirm: func(string) error { return nil }, Progress: progress.Silent{}})
		require.ErrorContains(t, err, want)
	}
	require.Equal(t, before, heads(t, store).Revision)
}

func TestExportOfClustersThatOverlapIsImportedWhole(t *testing.T) {
	store, entries := newFakeStore(t), sorted(cluster("/outer/", 1), cluster("/outer/inner/", 1))
	_, err := Import(t.Context(), store.Engine, sourceOf(t, entries), ImportOptions{Prefix: "/outer/", To: "/new/", Progress: progress.Silent{}})
	require.ErrorContains(t, err, "several clusters: /outer/, /outer/inner/")
	_, err = Import(t.Context(), store.Engine, sourceOf(t, entries), everything)
	require.NoError(t, err)
	require.Equal(t, entries, stored(t, store))
	for _, prefix := range []string{"/outer/", "/outer/inner/"} {
		require.NoError(t, store.Engine.Cluster(prefix).Enter(t.Context()))
	}
}
