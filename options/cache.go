package options

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/cacher"
)

// fillPatience is how long after its creation lists wait for a cache to fill.
// After that they fail with 429, as upstream's do, which protects the server.
const fillPatience = 10 * time.Second

// cachedStore is upstream's watch cache, except that a list waits for a new one
// to fill, and does not fail with 429.
//
// The finalizer of a CustomResourceDefinition creates a store and lists it at
// once. After a failure it tries again in 5 ms, and if its informer has not yet
// seen its own last write, it drops the work until a resync, minutes later. The
// event usually wins that race, as on etcd, but it is better not to run it.
type cachedStore struct {
	*cacher.CacheDelegator

	cache     *cacher.Cacher
	waitUntil time.Time
}

func newCachedStore(config cacher.Config) (*cachedStore, error) {
	cache, err := cacher.NewCacherFromConfig(config)
	if err != nil {
		return nil, err
	}
	return &cachedStore{
		CacheDelegator: cacher.NewCacheDelegator(cache, config.Storage),
		cache:          cache,
		waitUntil:      time.Now().Add(fillPatience),
	}, nil
}

func (s *cachedStore) GetList(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
	if !s.cache.Ready() {
		filling, cancel := context.WithDeadline(ctx, s.waitUntil)
		_ = s.cache.Wait(filling) // The list reports a cache that is still not ready.
		cancel()
	}
	return s.CacheDelegator.GetList(ctx, key, opts, list)
}

// Stop ends the cache's goroutines.
func (s *cachedStore) Stop() {
	s.CacheDelegator.Stop()
	s.cache.Stop()
}
