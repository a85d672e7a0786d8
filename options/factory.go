package options

import (
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	serverstorage "k8s.io/apiserver/pkg/server/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
)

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
