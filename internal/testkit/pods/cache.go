package pods

import (
	"cmp"
	"context"
	"path"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/cacher"
	storagetesting "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/clock"
)

// Cache is upstream's watch cache over a store.
type Cache struct {
	*cacher.CacheDelegator
	config       cacher.Config
	awaitCreates bool
	// Recorder notes the lists that the cache passed on.
	Recorder *storagetesting.KubernetesRecorder
}

// CacheOptions suit a cache to one of upstream's tests.
type CacheOptions struct {
	// ClusterScoped leaves an empty namespace out of the key.
	ClusterScoped bool
	// AwaitCreates makes Create wait until the cache has the object.
	AwaitCreates bool
	// Clock is the real one if nil.
	Clock clock.WithTicker
}

// NewCache returns a cache that is ready.
func NewCache(t testing.TB, below storage.Interface, codec runtime.Codec, options CacheOptions) *Cache {
	layer := &Cache{awaitCreates: options.AwaitCreates, Recorder: storagetesting.NewKubernetesRecorder(noEtcd{})}
	nodeName := func(object runtime.Object) string { return object.(*example.Pod).Spec.NodeName }
	layer.config = cacher.Config{
		Storage: &listRecorder{Interface: below, recorder: layer.Recorder}, Versioner: versioner, GroupResource: Resource, ResourcePrefix: "/pods/",
		EventsHistoryWindow: cacher.DefaultEventFreshDuration, Codec: codec, Clock: cmp.Or[clock.WithTicker](options.Clock, impatientClock{}),
		NewFunc: New, NewListFunc: NewList, GetAttrsFunc: Attributes,
		KeyFunc: func(object runtime.Object) (string, error) {
			if pod := object.(*example.Pod); options.ClusterScoped {
				return "/pods/" + path.Join(pod.Namespace, pod.Name), nil
			}
			return storage.NamespaceKeyFunc("/pods/", object)
		},
		IndexerFuncs: storage.IndexerFuncs{"spec.nodeName": nodeName},
		Indexers: &cache.Indexers{
			"f:spec.nodeName":      func(object any) ([]string, error) { return []string{nodeName(object.(runtime.Object))}, nil },
			"f:metadata.namespace": cache.MetaNamespaceIndexFunc,
		},
	}
	layer.Restart(t)
	return layer
}

// Restart makes a new cache, which has no history.
func (c *Cache) Restart(t testing.TB) {
	watchCache, err := cacher.NewCacherFromConfig(c.config)
	require.NoError(t, err)
	t.Cleanup(watchCache.Stop)
	require.NoError(t, watchCache.Wait(t.Context()))
	c.CacheDelegator = cacher.NewCacheDelegator(watchCache, c.config.Storage)
	t.Cleanup(c.Stop)
}

// Create implements storage.Interface.
func (c *Cache) Create(ctx context.Context, key string, object, out runtime.Object, ttl uint64) error {
	if err := c.CacheDelegator.Create(ctx, key, object, out, ttl); err != nil || !c.awaitCreates {
		return err
	}
	return c.Get(ctx, key, storage.GetOptions{ResourceVersion: out.(*example.Pod).ResourceVersion}, &example.Pod{})
}

// listRecorder notes each list in the form that upstream's test expects of etcd's client.
type listRecorder struct {
	storage.Interface
	recorder *storagetesting.KubernetesRecorder
	keys     atomic.Pointer[storage.KeysFunc]
}

func (r *listRecorder) GetList(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
	prefix, keyErr := storage.PrepareKey("/pods/", key, opts.Recursive)
	prefix = "/registry" + prefix
	if rev, from, err := storage.ValidateListOptions(prefix, versioner, opts); err == nil && keyErr == nil {
		if _, err := r.recorder.List(ctx, prefix, kubernetes.ListOptions{Revision: rev, Continue: from, Limit: opts.Predicate.Limit}); err != nil {
			return err
		}
	}
	return r.Interface.GetList(ctx, key, opts, list)
}

// EnableResourceSizeEstimation lets a second cache start on the same store.
func (r *listRecorder) EnableResourceSizeEstimation(keys storage.KeysFunc) error {
	if r.keys.Swap(&keys) != nil {
		return nil
	}
	return r.Interface.EnableResourceSizeEstimation(func(ctx context.Context) ([]string, error) { return (*r.keys.Load())(ctx) })
}

type noEtcd struct{ kubernetes.Interface }

func (noEtcd) List(context.Context, string, kubernetes.ListOptions) (kubernetes.ListResponse, error) {
	return kubernetes.ListResponse{}, nil
}

// impatientClock shortens only the 15 s for which the cache waits between looks at the floor.
type impatientClock struct{ clock.RealClock }

func (c impatientClock) NewTimer(d time.Duration) clock.Timer {
	return impatientTimer{c.RealClock.NewTimer(shortened(d))}
}

type impatientTimer struct{ clock.Timer }

func (t impatientTimer) Reset(d time.Duration) bool { return t.Timer.Reset(shortened(d)) }

func shortened(d time.Duration) time.Duration {
	if d == 15*time.Second {
		return 20 * time.Millisecond
	}
	return d
}
