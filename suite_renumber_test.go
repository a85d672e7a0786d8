package spannerstore

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
)

// renumberedStore shows a store's revisions as 1, 2, 3 and so on, and changes
// nothing else. Writes must come one at a time.
type renumberedStore struct {
	storage.Interface

	mu sync.Mutex
	// revisions[n-1] is the real revision of number n.
	revisions []int64
}

func newRenumberedStore(t *testing.T, inner storage.Interface) *renumberedStore {
	r := &renumberedStore{Interface: inner}
	_, err := r.GetCurrentResourceVersion(t.Context())
	require.NoError(t, err)
	return r
}

func (r *renumberedStore) number(actual int64) int64 {
	if actual <= 0 {
		return actual
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	i, known := slices.BinarySearch(r.revisions, actual)
	if !known {
		if i < len(r.revisions) {
			panic(fmt.Sprintf("revision %d appeared after a higher one", actual))
		}
		r.revisions = append(r.revisions, actual)
	}
	return int64(i + 1)
}

func (r *renumberedStore) real(number int64) int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case number <= 0:
		return number
	case number > int64(len(r.revisions)):
		return math.MaxInt64
	}
	return r.revisions[number-1]
}

func mapVersion(text string, convert func(int64) int64) string {
	if parsed, err := strconv.ParseInt(text, 10, 64); err == nil {
		return strconv.FormatInt(convert(parsed), 10)
	}
	return text
}

func mapToken(token string, convert func(int64) int64) string {
	key, rev, err := storage.DecodeContinue(token, "/")
	if err != nil {
		return token
	}
	token, err = storage.EncodeContinue(key, "/", convert(rev))
	utilruntime.Must(err)
	return token
}

func mapObject(object runtime.Object, convert func(int64) int64) {
	if accessor, err := meta.Accessor(object); err == nil {
		accessor.SetResourceVersion(mapVersion(accessor.GetResourceVersion(), convert))
	}
}

// realCopy maps a cached object, which may be nil.
func (r *renumberedStore) realCopy(cached runtime.Object) runtime.Object {
	if cached != nil {
		cached = cached.DeepCopyObject()
		mapObject(cached, r.real)
	}
	return cached
}

func (r *renumberedStore) Create(ctx context.Context, key string, object, out runtime.Object, ttl uint64) error {
	defer mapObject(out, r.number)
	return r.Interface.Create(ctx, key, object, out, ttl)
}

func (r *renumberedStore) Delete(ctx context.Context, key string, out runtime.Object, preconditions *storage.Preconditions,
	validate storage.ValidateObjectFunc, cached runtime.Object, opts storage.DeleteOptions) error {
	defer mapObject(out, r.number)
	return r.Interface.Delete(ctx, key, out, preconditions, validate, r.realCopy(cached), opts)
}

func (r *renumberedStore) GuaranteedUpdate(ctx context.Context, key string, out runtime.Object, ignoreNotFound bool,
	preconditions *storage.Preconditions, tryUpdate storage.UpdateFunc, cached runtime.Object) error {
	defer mapObject(out, r.number)
	return r.Interface.GuaranteedUpdate(ctx, key, out, ignoreNotFound, preconditions, tryUpdate, r.realCopy(cached))
}

func (r *renumberedStore) GetList(ctx context.Context, key string, opts storage.ListOptions, out runtime.Object) error {
	opts.ResourceVersion = mapVersion(opts.ResourceVersion, r.real)
	opts.Predicate.Continue = mapToken(opts.Predicate.Continue, r.real)
	if err := r.Interface.GetList(ctx, key, opts, out); err != nil {
		return err
	}
	list := out.(*example.PodList)
	for i := range list.Items {
		mapObject(&list.Items[i], r.number)
	}
	list.ResourceVersion, list.Continue = mapVersion(list.ResourceVersion, r.number), mapToken(list.Continue, r.number)
	return nil
}

func (r *renumberedStore) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	opts.ResourceVersion = mapVersion(opts.ResourceVersion, r.real)
	w, err := r.Interface.Watch(ctx, key, opts)
	if err != nil {
		return nil, err
	}
	return watch.Filter(w, func(event watch.Event) (watch.Event, bool) {
		mapObject(event.Object, r.number)
		return event, true
	}), nil
}

func (r *renumberedStore) GetCurrentResourceVersion(ctx context.Context) (uint64, error) {
	current, err := r.Interface.GetCurrentResourceVersion(ctx)
	return uint64(r.number(int64(current))), err
}

func (r *renumberedStore) CompactRevision() int64 { return r.number(r.Interface.CompactRevision()) }
