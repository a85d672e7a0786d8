package transfer

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
)

func planDrop(t *testing.T, store enginetest.Process) DropPlan {
	t.Helper()
	plan, err := PlanDrop(t.Context(), store.Inspect(registry.Prefix))
	require.NoError(t, err)
	return plan
}

func TestDropResumesAndEmptiesOneCluster(t *testing.T) {
	store, entries, neighbour := newFakeStore(t), cluster("/registry/", engine.BatchWrites+5), cluster("/registry2/", 1)
	fill(t, store, slices.Concat(entries, neighbour))
	plan := planDrop(t, store)
	require.EqualValues(t, len(entries), plan.Objects)

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	require.ErrorContains(t, Drop(ctx, store.Engine, plan, 0, &hook{phase: "deleting", after: 1, run: cancel}), "run it again to resume")
	require.True(t, store.Busy("/registry/"), "no apiserver may start on half a cluster")
	_, err := Import(t.Context(), store.Engine, sourceOf(t, entries), registry)
	require.ErrorContains(t, err, "a drop of /registry/ is unfinished")
	_, err = Abort(t.Context(), store.Engine, "/", progress.Silent{})
	require.ErrorContains(t, err, "a drop of /registry/ is unfinished")

	plan = planDrop(t, store)
	require.EqualValues(t, 6, plan.Objects)
	require.NoError(t, Drop(t.Context(), store.Engine, plan, 0, progress.Silent{}))
	require.Equal(t, neighbour, stored(t, store))
	requireNoWork(t, store)
	require.Zero(t, heads(t, store).Reset)
}

func TestDropRefusesAClusterThatIsWritten(t *testing.T) {
	entries, lease := cluster("/registry/", engine.BatchWrites+5), []table.Row{{Key: "/registry/leases/kube-system/apiserver", Value: []byte("renewed")}}
	store := newFakeStore(t)
	fill(t, store, entries)
	renew := func() { fill(t, store, lease) }

	err := Drop(t.Context(), store.Engine, planDrop(t, store), time.Second, &hook{phase: "listening for apiservers", run: renew})
	require.ErrorContains(t, err, `is being served: "/registry/leases/kube-system/apiserver"`)
	require.Equal(t, sorted(entries, lease), stored(t, store))
	requireNoWork(t, store)

	// A writer that was silent for too long is refused, so it loses nothing that it was told is stored.
	require.NoError(t, Drop(t.Context(), store.Engine, planDrop(t, store), 0, &hook{phase: "deleting", after: 1, run: func() {
		_, err := store.Engine.Cluster("/registry/").Write(t.Context(), table.Write{Key: "/registry/late"})
		require.ErrorContains(t, err, "a drop of /registry/ is unfinished")
	}}))
	require.Empty(t, stored(t, store))
}

func TestDropTakesOnlyOneWholeCluster(t *testing.T) {
	store := newFakeStore(t)
	fill(t, store, slices.Concat(cluster("/outer/", 1), cluster("/outer/inner/", 1), cluster("/other/", 1), cluster("/tenants/a/", 1)))
	interrupt(t, store, sourceOf(t, cluster("/registry/", engine.BatchWrites)))
	for prefix, want := range map[string]string{
		"/tenants/":          `contains the cluster "/tenants/a/"`,
		"/outer/":            `contains the cluster "/outer/inner/"`,
		"/other/configmaps/": "only a part of the cluster /other/",
		"/typo/":             "no objects under /typo/",
		"/registry/":         "import --abort --prefix /registry/",
	} {
		_, err := PlanDrop(t.Context(), store.Inspect(prefix))
		require.ErrorContains(t, err, want)
	}
	_, err := Abort(t.Context(), store.Engine, "/", progress.Silent{})
	require.NoError(t, err)
	_, err = PlanDrop(t.Context(), store.Inspect("/"))
	require.ErrorContains(t, err, "one cluster at a time")
}

func TestDropSparesAnEncryptedClusterThatWasStoredInside(t *testing.T) {
	store := newFakeStore(t)
	fill(t, store, append(cluster("/registry/", 1), table.Row{Key: "/registry/inner/services/specs/default/kubernetes", Value: []byte("k8s:enc:")}))
	_, err := PlanDrop(t.Context(), store.Inspect("/registry/"))
	require.ErrorContains(t, err, `contains the cluster "/registry/inner/"`)
}
