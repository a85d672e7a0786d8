package spannerstore

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
	etcdmetrics "k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"

	"github.com/spannerstore/spannerstore/internal/engine"
)

// Create returns the store of one resource. It has the signature of factory.Create
// in Kubernetes 1.37, whose further argument in 1.38 is Hooks.ReverseKey. It uses the config's Prefix, Codec, Transformer and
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
	var err error
	if s.cluster, err = b.cluster(s.codec.pathPrefix + "/"); err != nil {
		return nil, nil, fmt.Errorf("%s: %w", b.config.Database, err)
	}
	etcdmetrics.Register()

	var destroy context.CancelFunc
	s.alive, destroy = context.WithCancel(b.running)
	return s, factory.DestroyFunc(destroy), nil
}

// cluster keeps a server from starting on a prefix that is closed. Other
// failures are left to the stores' own calls, which look at the record again.
func (b *Backend) cluster(prefix string) (*engine.Cluster, error) {
	b.mu.Lock()
	cluster := b.clusters[prefix]
	b.mu.Unlock()
	if cluster != nil {
		return cluster, nil
	}
	cluster = b.engine.Cluster(prefix)
	if closed, found := errors.AsType[*engine.ClosedError](cluster.Enter(b.running)); found {
		return nil, closed
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.clusters[prefix] = cluster
	return cluster, nil
}
