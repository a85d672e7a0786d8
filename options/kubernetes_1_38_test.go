//go:build kubernetes1.38

package options_test

import (
	"path"

	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
)

func decorate(opts generic.RESTOptions) (storage.Interface, factory.DestroyFunc, error) {
	nameOf := func(key string) (name, namespace string, err error) { return path.Base(key), "", nil }
	return opts.Decorator(opts.StorageConfig, "/things", keyOfThing, nameOf, newThing, newThings, storage.DefaultClusterScopedAttr, nil, nil)
}
