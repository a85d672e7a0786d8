//go:build !kubernetes1.38

package pods

import (
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
)

// Minor is that of the Kubernetes that the tests are built against.
const Minor = 37

func createOnEtcd(config storagebackend.ConfigForResource) (storage.Interface, factory.DestroyFunc, error) {
	return factory.Create(config, New, NewList, "/pods/")
}
