package spannerstore

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/cacher"
	storagetesting "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/clock"
)

// cacheLayer is upstream's watch cache over a store.
type cacheLayer struct {
	*cacher.CacheDelegator
	config     cacher.Config
	awaitCache bool
	// recorder notes the lists that the cache passed on.
	recorder *storagetesting.KubernetesRecorder
}

func newCacheLayer(t testing.TB, below storage.Interface, codec runtime.Codec, c suiteCase) *cacheLayer {
	layer := &cacheLayer{awaitCache: c.awaitCache, recorder: storagetesting.NewKubernetesRecorder(noEtcd{})}
	nodeName := func(object runtime.Object) string { return object.(*example.Pod).Spec.NodeName }
	layer.config = cacher.Config{
		Storage: listRecorder{below, layer.recorder}, Versioner: versioner, GroupResource: pods, ResourcePrefix: "/pods/",
		EventsHistoryWindow: cacher.DefaultEventFreshDuration, Codec: codec, Clock: impatientClock{},
		NewFunc: newPod, NewListFunc: newPodList, GetAttrsFunc: podAttributes,
		KeyFunc: func(object runtime.Object) (string, error) {
			if c.clusterScoped {
				return storage.NoNamespaceKeyFunc("/pods/", object)
			}
			return storage.NamespaceKeyFunc("/pods/", object)
		},
		IndexerFuncs: storage.IndexerFuncs{"spec.nodeName": nodeName},
		Indexers: &cache.Indexers{
			"f:spec.nodeName":      func(object any) ([]string, error) { return []string{nodeName(object.(runtime.Object))}, nil },
			"f:metadata.namespace": cache.MetaNamespaceIndexFunc,
		},
	}
	layer.start(t)
	return layer
}

// start makes a new cache, which has no history.
func (c *cacheLayer) start(t testing.TB) {
	watchCache, err := cacher.NewCacherFromConfig(c.config)
	require.NoError(t, err)
	t.Cleanup(watchCache.Stop)
	require.NoError(t, watchCache.Wait(t.Context()))
	c.CacheDelegator = cacher.NewCacheDelegator(watchCache, c.config.Storage)
	t.Cleanup(c.Stop)
}

func (c *cacheLayer) Create(ctx context.Context, key string, object, out runtime.Object, ttl uint64) error {
	if err := c.CacheDelegator.Create(ctx, key, object, out, ttl); err != nil || !c.awaitCache {
		return err
	}
	return c.Get(ctx, key, storage.GetOptions{ResourceVersion: out.(*example.Pod).ResourceVersion}, &example.Pod{})
}

func podAttributes(object runtime.Object) (labels.Set, fields.Set, error) {
	pod := object.(*example.Pod)
	return pod.Labels, fields.Set{"metadata.name": pod.Name, "metadata.namespace": pod.Namespace, "spec.nodeName": pod.Spec.NodeName}, nil
}

// listRecorder notes each list in the form that upstream's test expects of etcd's client.
type listRecorder struct {
	storage.Interface
	recorder *storagetesting.KubernetesRecorder
}

func (r listRecorder) GetList(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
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
func (r listRecorder) EnableResourceSizeEstimation(keys storage.KeysFunc) error {
	if s, ok := r.Interface.(*store); ok {
		s.sizes.Store(nil)
	}
	return r.Interface.EnableResourceSizeEstimation(keys)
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
