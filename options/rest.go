package options

import (
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/generic"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	serverstorage "k8s.io/apiserver/pkg/server/storage"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/cacher"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"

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

// storeRequest is the arguments of a generic.StorageDecorator, whose type differs between the minors of Kubernetes.
type storeRequest struct {
	config *storagebackend.ConfigForResource
	// cache is incomplete: newStore adds the store, and the fields that come from config.
	cache      cacher.Config
	reverseKey func(key string) (name, namespace string, err error)
}

// newStore stands in for upstream's two decorators, which can only create etcd stores.
func (s *Storage) newStore(backend *spannerstore.Backend, cached bool, request storeRequest) (storage.Interface, factory.DestroyFunc, error) {
	config, cache := request.config, request.cache
	var hooks spannerstore.Hooks
	if s.hooks != nil {
		hooks = s.hooks(config.GroupResource)
	}
	// A wrapper may need more of a deleted object than its name.
	if hooks.ReverseKey == nil && hooks.WrapWatchObject == nil {
		hooks.ReverseKey = request.reverseKey
	}
	store, destroyStore, err := backend.CreateWithHooks(*config, cache.NewFunc, cache.NewListFunc, cache.ResourcePrefix, hooks)
	if err != nil || !cached {
		return store, destroyStore, err
	}
	cache.Storage, cache.Versioner = store, store.Versioner()
	cache.Codec, cache.GroupResource, cache.EventsHistoryWindow = config.Codec, config.GroupResource, config.EventsHistoryWindow
	front, err := newCachedStore(cache)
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

// WrapStorageFactory returns a factory that applies the overrides. Only servers
// that make etcd stores straight from a factory need it, as kube-apiserver does
// to keep the NodePort allocator beside the Services.
func (s *Storage) WrapStorageFactory(upstream serverstorage.StorageFactory) serverstorage.StorageFactory {
	if !s.onSpanner() {
		return upstream
	}
	return storageFactory{StorageFactory: upstream, storage: s}
}

type storageFactory struct {
	serverstorage.StorageFactory
	storage *Storage
}

func (f storageFactory) NewConfig(resource schema.GroupResource, example runtime.Object) (*storagebackend.ConfigForResource, error) {
	config, err := f.StorageFactory.NewConfig(resource, example)
	if err != nil {
		return nil, err
	}
	directed := *config
	f.storage.locate(resource).direct(&directed.Config)
	return &directed, nil
}

func (f storageFactory) Configs() []storagebackend.Config {
	var configs []storagebackend.Config
	for _, location := range f.storage.locations {
		configs = append(configs, location.etcd)
	}
	return configs
}
