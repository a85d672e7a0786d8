package options

import (
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/generic"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/cacher"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/client-go/tools/cache"

	"github.com/spannerstore/spannerstore"
)

// WrapRESTOptionsGetter returns a getter whose stores are in Spanner, or where
// an override sends them. Codecs, key prefixes and encryption are still those
// of upstream.
func (s *Storage) WrapRESTOptionsGetter(upstream generic.RESTOptionsGetter) generic.RESTOptionsGetter {
	if !s.onSpanner() {
		return upstream
	}
	return restOptionsGetter{upstream: upstream, storage: s}
}

type restOptionsGetter struct {
	upstream generic.RESTOptionsGetter
	storage  *Storage
}

func (g restOptionsGetter) GetRESTOptions(resource schema.GroupResource, example runtime.Object) (generic.RESTOptions, error) {
	opts, err := g.upstream.GetRESTOptions(resource, example)
	if err != nil {
		return generic.RESTOptions{}, err
	}
	location := g.storage.locate(resource)
	config := *opts.StorageConfig
	location.direct(&config.Config)
	opts.StorageConfig = &config
	if location.backend == nil {
		return opts, nil
	}

	cached, err := watchCacheEnabled(g.storage.etcd, resource)
	if err != nil {
		return generic.RESTOptions{}, err
	}
	opts.Decorator = g.storage.decorator(location.backend, cached)
	opts.DeleteCollectionWorkers = g.storage.deleteWorkers
	return opts, nil
}

func watchCacheEnabled(etcd *genericoptions.EtcdOptions, resource schema.GroupResource) (bool, error) {
	if !etcd.EnableWatchCache {
		return false, nil
	}
	sizes, err := genericoptions.ParseWatchCacheSizes(etcd.WatchCacheSizes)
	size, listed := sizes[resource]
	return !listed || size > 0, err
}

// decorator stands in for upstream's two, which can only create etcd stores.
func (s *Storage) decorator(backend *spannerstore.Backend, cached bool) generic.StorageDecorator {
	return func(
		config *storagebackend.ConfigForResource,
		resourcePrefix string,
		keyOf func(runtime.Object) (string, error),
		newObject, newList func() runtime.Object,
		attributesOf storage.AttrFunc,
		triggers storage.IndexerFuncs,
		indexers *cache.Indexers,
	) (storage.Interface, factory.DestroyFunc, error) {
		var hooks spannerstore.Hooks
		if s.hooks != nil {
			hooks = s.hooks(config.GroupResource)
		}
		store, destroyStore, err := backend.CreateWithHooks(*config, newObject, newList, resourcePrefix, hooks)
		if err != nil || !cached {
			return store, destroyStore, err
		}
		front, err := newCachedStore(cacher.Config{
			Storage:             store,
			Versioner:           store.Versioner(),
			Codec:               config.Codec,
			GroupResource:       config.GroupResource,
			EventsHistoryWindow: config.EventsHistoryWindow,
			ResourcePrefix:      resourcePrefix,
			NewFunc:             newObject,
			NewListFunc:         newList,
			KeyFunc:             keyOf,
			GetAttrsFunc:        attributesOf,
			IndexerFuncs:        triggers,
			Indexers:            indexers,
		})
		if err != nil {
			destroyStore()
			return nil, nil, err
		}
		// A resource and its subresources each destroy the store that they share.
		return front, sync.OnceFunc(func() {
			front.Stop()
			destroyStore()
		}), nil
	}
}
