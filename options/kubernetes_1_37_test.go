//go:build !kubernetes1.38

package options_test

import (
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
)

func decorate(opts generic.RESTOptions) (storage.Interface, factory.DestroyFunc, error) {
	return opts.Decorator(opts.StorageConfig, "/things", keyOfThing, newThing, newThings, storage.DefaultClusterScopedAttr, nil, nil)
}
