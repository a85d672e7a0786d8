package spannerstore

import (
	"context"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
	etcdmetrics "k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
)

// Create returns the store of one resource. It has the signature of upstream's
// factory.Create, and uses the config's Prefix, Codec, Transformer and
// GroupResource. The DestroyFunc ends the store's watches, and leaves the backend open.
func (b *Backend) Create(config storagebackend.ConfigForResource, newFunc, newListFunc func() runtime.Object,
	resourcePrefix string) (storage.Interface, factory.DestroyFunc, error) {
	return b.CreateWithHooks(config, newFunc, newListFunc, resourcePrefix, Hooks{})
}

// CreateWithHooks is Create with hooks on the store's lists and watches.
func (b *Backend) CreateWithHooks(config storagebackend.ConfigForResource, newFunc, _ func() runtime.Object,
	resourcePrefix string, hooks Hooks) (storage.Interface, factory.DestroyFunc, error) {
	if !strings.HasPrefix(resourcePrefix, "/") || resourcePrefix == "/" {
		return nil, nil, fmt.Errorf("resource prefix %q must start with a slash and name a resource", resourcePrefix)
	}
	if config.Codec == nil {
		return nil, nil, fmt.Errorf("the storage config of %s has no codec", resourcePrefix)
	}
	s := &store{
		backend:  b,
		codec:    newCodec(config, resourcePrefix),
		resource: config.GroupResource,
		newFunc:  newFunc,
		hooks:    hooks,
	}
	prefix := s.codec.pathPrefix + "/"
	if b.kv.LastHeads().Importing(prefix) {
		return nil, nil, fmt.Errorf("%s in %s: %w", prefix, b.config.Database, errImporting)
	}
	b.mu.Lock()
	b.prefixes[prefix] = true
	b.mu.Unlock()
	etcdmetrics.Register()

	var destroy context.CancelFunc
	s.alive, destroy = context.WithCancel(b.running)
	return s, factory.DestroyFunc(destroy), nil
}
