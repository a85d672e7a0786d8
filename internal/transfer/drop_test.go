package transfer

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/kv"
)

func planDrop(t *testing.T, store *kv.Store) DropPlan {
	t.Helper()
	plan, err := PlanDrop(t.Context(), store, registry.Prefix)
	require.NoError(t, err)
	return plan
}

func TestDropResumesAndEmptiesOneCluster(t *testing.T) {
	store, entries, neighbour := newFakeStore(t), cluster("/registry/", flushWrites+5), cluster("/registry2/", 1)
	fill(t, store, slices.Concat(entries, neighbour))
	plan := planDrop(t, store)
	require.EqualValues(t, len(entries), plan.Objects)

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	require.ErrorContains(t, Drop(ctx, store, plan, 0, &hook{phase: "deleting", after: 1, run: cancel}), "run it again to resume")
	require.True(t, heads(t, store).Importing("/registry/"), "no apiserver may start on half a cluster")
	_, err := Import(t.Context(), store, sourceOf(t, entries), registry)
	require.ErrorContains(t, err, "a drop of /registry/ is unfinished")
	_, err = Abort(t.Context(), store, "/", Silent{})
	require.ErrorContains(t, err, "a drop of /registry/ is unfinished")

	plan = planDrop(t, store)
	require.EqualValues(t, 6, plan.Objects)
	require.NoError(t, Drop(t.Context(), store, plan, 0, Silent{}))
	require.Equal(t, neighbour, stored(t, store))
	require.Empty(t, heads(t, store).Imports)
	require.Zero(t, heads(t, store).Reset)
}

func TestDropRefusesAClusterThatIsWritten(t *testing.T) {
	entries, lease := cluster("/registry/", flushWrites+5), []Entry{{Key: "/registry/leases/kube-system/apiserver", Value: []byte("renewed")}}
	store := newFakeStore(t)
	fill(t, store, entries)
	renew := func() { fill(t, store, lease) }

	err := Drop(t.Context(), store, planDrop(t, store), time.Second, &hook{phase: "listening for apiservers", run: renew})
	require.ErrorContains(t, err, `is being served: "/registry/leases/kube-system/apiserver"`)
	require.Equal(t, sorted(entries, lease), stored(t, store))
	require.Empty(t, heads(t, store).Imports)

	// A writer that was silent for too long still loses nothing that the operator was not asked about.
	err = Drop(t.Context(), store, planDrop(t, store), 0, &hook{phase: "deleting", after: 1, run: renew})
	require.ErrorContains(t, err, "is being served")
	require.Equal(t, lease, stored(t, store))
}

func TestDropTakesOnlyOneWholeCluster(t *testing.T) {
	store := newFakeStore(t)
	fill(t, store, slices.Concat(cluster("/outer/", 1), cluster("/outer/inner/", 1), cluster("/other/", 1), cluster("/tenants/a/", 1)))
	interrupt(t, store, sourceOf(t, cluster("/registry/", flushWrites)))
	for prefix, want := range map[string]string{
		"/tenants/":          `holds the cluster "/tenants/a/"`,
		"/outer/":            `holds the cluster "/outer/inner/"`,
		"/other/configmaps/": "only a part of the cluster /other/",
		"/typo/":             "no objects under /typo/",
		"/registry/":         "import --abort --prefix /registry/",
	} {
		_, err := PlanDrop(t.Context(), store, prefix)
		require.ErrorContains(t, err, want)
	}
	_, err := Abort(t.Context(), store, "/", Silent{})
	require.NoError(t, err)
	_, err = PlanDrop(t.Context(), store, "/")
	require.ErrorContains(t, err, "drop one cluster at a time")
}
