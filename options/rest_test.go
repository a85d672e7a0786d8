package options_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestDeleteWorkersDefaultOnlyOnSpanner(t *testing.T) {
	database := spannertest.NewDatabase(t)
	workers := func(resource string, flags ...string) int {
		return restOptions(t, open(t, onSpanner(database, flags...)), resource).DeleteCollectionWorkers
	}
	require.Equal(t, 50, workers("events"))
	require.Equal(t, 1, workers("events", "--delete-collection-workers=1"))
	require.Equal(t, 200, workers("events", "--delete-collection-workers=200"))
	require.Equal(t, 1, workers("events", "--etcd-db-metric-poll-interval=0", "--etcd-servers-overrides=/events#http://127.0.0.1:1"))
}

// deleteCollection runs upstream's registry on the simulation of production, in virtual time.
func deleteCollection(t *testing.T, objects, workers int) (left int64) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		tuned := tuning.Tuning{Client: fakespanner.New(fakespanner.Production).Connect("server"), KV: kv.Options{Transactions: kv.ProductionTransactions}}
		backend, err := spannerstore.Open(tuned.In(t.Context()), spannerstore.Config{Database: "projects/p/instances/i/databases/d", Poller: spannerstore.PollerFollow})
		require.NoError(t, err)
		defer backend.Close()
		store, destroy, err := backend.Create(*storagebackend.NewDefaultConfig("/registry", pods.Codec).ForResource(pods.Resource), pods.New, pods.NewList, "/pods")
		require.NoError(t, err)
		defer destroy()
		var creators errgroup.Group
		creators.SetLimit(200)
		for i := range objects {
			name := pods.NumberedName(i)
			creators.Go(func() error { return store.Create(t.Context(), pods.Key(name), pods.Pod(name, ""), nil, 0) })
		}
		require.NoError(t, creators.Wait())

		collection := &registry.Store{
			NewFunc: pods.New, NewListFunc: pods.NewList, DefaultQualifiedResource: pods.Resource,
			KeyRootFunc:             func(context.Context) string { return "/pods" },
			KeyFunc:                 func(_ context.Context, name string) (string, error) { return pods.Key(name), nil },
			PredicateFunc:           everyObject,
			DeleteStrategy:          anyKind{scheme.Scheme},
			Storage:                 registry.DryRunnableStorage{Storage: store},
			DeleteCollectionWorkers: workers,
		}
		const requestTimeout = time.Minute
		ctx, cancel := context.WithTimeout(t.Context(), requestTimeout)
		defer cancel()
		started := time.Now()
		_, refusal := collection.DeleteCollection(ctx, rest.ValidateAllObjectFunc, &metav1.DeleteOptions{}, nil)
		took := time.Since(started)
		stats, err := store.Stats(t.Context())
		require.NoError(t, err)
		left = stats.ObjectCount
		require.Equal(t, left == 0, refusal == nil, "got %v", refusal)
		t.Logf("%d workers deleted %d objects in %s", workers, int64(objects)-left, took)
	})
	return left
}

func everyObject(labels.Selector, fields.Selector) storage.SelectionPredicate {
	return storage.Everything
}

// anyKind is a strategy for objects whose kind only a message would name.
type anyKind struct{ runtime.ObjectTyper }

func (anyKind) ObjectKinds(runtime.Object) ([]schema.GroupVersionKind, bool, error) {
	return []schema.GroupVersionKind{{Version: "v1", Kind: "Pod"}}, false, nil
}

func TestTenThousandObjectsAreDeletedInOneRequest(t *testing.T) {
	byDefault := restOptions(t, open(t, onSpanner(spannertest.NewDatabase(t))), "events").DeleteCollectionWorkers
	require.Zero(t, deleteCollection(t, 10_000, byDefault))
	require.Positive(t, deleteCollection(t, 3_000, 1), "upstream's default would do")
}

func TestHooksReachStoresWithAndWithoutACache(t *testing.T) {
	spanner, _, err := parse(onSpanner(spannertest.NewDatabase(t), "--watch-cache-sizes=uncached#0")...)
	require.NoError(t, err)
	spanner.Hooks = func(resource schema.GroupResource) spannerstore.Hooks {
		note := func(object runtime.Object, key string) runtime.Object {
			object.(*corev1.ConfigMap).Data = map[string]string{resource.Resource: key}
			return object
		}
		return spannerstore.Hooks{
			WrapWatchObject: note,
			ListItemDecoded: func(_ context.Context, object runtime.Object, key string, _ int64) { note(object, key) },
		}
	}
	opened, err := spanner.Open(t.Context())
	require.NoError(t, err)
	t.Cleanup(opened.Close)
	require.NoError(t, newStore(t, opened, "writer").Create(t.Context(), "/things/a", &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "a"}}, nil, 0))

	for _, resource := range []string{"cached", "uncached"} {
		store, want := newStore(t, opened, resource), map[string]string{resource: "/registry/things/a"}
		everything := storage.ListOptions{Recursive: true, Predicate: storage.Everything}
		var list corev1.ConfigMapList
		require.NoError(t, store.GetList(t.Context(), "/things", everything, &list))
		require.Equal(t, want, list.Items[0].Data)
		watcher, err := store.Watch(t.Context(), "/things", everything)
		require.NoError(t, err)
		event := pods.NextEvent(t, watcher)
		require.Equal(t, watch.Added, event.Type, event.Object)
		require.Equal(t, want, event.Object.(*corev1.ConfigMap).Data)
		watcher.Stop()
	}
}
