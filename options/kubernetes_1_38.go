//go:build kubernetes1.38

package options

import (
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/cacher"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/client-go/tools/cache"

	"github.com/spannerstore/spannerstore"
)

func (s *Storage) decorator(backend *spannerstore.Backend, cached bool) generic.StorageDecorator {
	return func(
		config *storagebackend.ConfigForResource,
		resourcePrefix string,
		keyOf generic.CacheKeyFunc,
		reverseKey storage.ReverseKeyFunc,
		newObject, newList func() runtime.Object,
		attributesOf storage.AttrFunc,
		triggers storage.IndexerFuncs,
		indexers *cache.Indexers,
	) (storage.Interface, factory.DestroyFunc, error) {
		return s.newStore(backend, cached, storeRequest{config: config, reverseKey: reverseKey, cache: cacher.Config{
			ResourcePrefix: resourcePrefix, NewFunc: newObject, NewListFunc: newList,
			KeyFunc: keyOf, GetAttrsFunc: attributesOf, IndexerFuncs: triggers, Indexers: indexers,
			WatchCacheMaxEvents: config.WatchCacheMaxEvents,
			// Upstream, too, keeps the gets of resources that may be encrypted on the store.
			DisableConsistentGetFromCache: config.Transformer != nil,
		}})
	}
}
