//go:build kubernetes1.38

package pods

import (
	"context"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
)

// Minor is that of the Kubernetes that the tests are built against.
const Minor = 38

func createOnEtcd(config storagebackend.ConfigForResource) (storage.Interface, factory.DestroyFunc, error) {
	return factory.Create(config, New, NewList, nil, "/pods/")
}

func (r *Renumbered) realState(from *storage.ObjState) *storage.ObjState {
	state := *from
	state.Rev = r.Real(from.Rev)
	return &state
}

// UpdateOnce implements storage.Interface.
func (r *Renumbered) UpdateOnce(ctx context.Context, key string, from *storage.ObjState, updated runtime.Object, ttl uint64,
	out runtime.Object, ignoreNotFound bool) (*storage.ObjState, error) {
	defer mapObject(out, r.Number)
	sent := r.realState(from)
	state, err := r.Interface.UpdateOnce(ctx, key, sent, updated, ttl, out, ignoreNotFound)
	if state == sent {
		return from, err
	}
	if state != nil {
		state.Rev = r.Number(state.Rev)
		state.Meta.ResourceVersion = uint64(state.Rev)
		mapObject(state.Obj, r.Number)
	}
	return state, r.numbered(err)
}

// DeleteOnce implements storage.Interface.
func (r *Renumbered) DeleteOnce(ctx context.Context, key string, from *storage.ObjState, out runtime.Object) error {
	defer mapObject(out, r.Number)
	return r.numbered(r.Interface.DeleteOnce(ctx, key, r.realState(from), out))
}
