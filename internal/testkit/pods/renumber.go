package pods

import (
	"context"
	"errors"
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

	"github.com/spannerstore/spannerstore/internal/revision"
)

// Renumbered shows a store's revisions as 1, 2, 3 and so on, and changes
// nothing else. Writes must come one at a time.
type Renumbered struct {
	storage.Interface
	// Prefix is the store's, for the errors of preconditions. Those name revisions, and so are checked here.
	Prefix string

	mu sync.Mutex
	// revisions[n-1] is the real revision of number n.
	revisions []int64
}

// NewRenumbered gives the current revision the number 1.
func NewRenumbered(t *testing.T, inner storage.Interface) *Renumbered {
	r := &Renumbered{Interface: inner}
	_, err := r.GetCurrentResourceVersion(t.Context())
	require.NoError(t, err)
	return r
}

// Number returns the number of a real revision.
func (r *Renumbered) Number(actual int64) int64 {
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

// Real returns the real revision of a number.
func (r *Renumbered) Real(number int64) int64 {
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
func (r *Renumbered) realCopy(cached runtime.Object) runtime.Object {
	if cached != nil {
		cached = cached.DeepCopyObject()
		mapObject(cached, r.Real)
	}
	return cached
}

func (r *Renumbered) numberedCopy(object runtime.Object) runtime.Object {
	object = object.DeepCopyObject()
	mapObject(object, r.Number)
	return object
}

// numbered maps the revision that an error carries.
func (r *Renumbered) numbered(err error) error {
	if failure, ok := errors.AsType[*storage.StorageError](err); ok {
		failure.ResourceVersion = r.Number(failure.ResourceVersion)
	}
	return err
}

// Create implements storage.Interface.
func (r *Renumbered) Create(ctx context.Context, key string, object, out runtime.Object, ttl uint64) error {
	defer mapObject(out, r.Number)
	return r.Interface.Create(ctx, key, object, out, ttl)
}

// Delete implements storage.Interface.
func (r *Renumbered) Delete(ctx context.Context, key string, out runtime.Object, preconditions *storage.Preconditions,
	validate storage.ValidateObjectFunc, cached runtime.Object, opts storage.DeleteOptions) error {
	defer mapObject(out, r.Number)
	check := func(ctx context.Context, object runtime.Object) error {
		object = r.numberedCopy(object)
		if err := preconditions.Check(r.Prefix+key, object); err != nil {
			return err
		}
		return validate(ctx, object)
	}
	return r.numbered(r.Interface.Delete(ctx, key, out, nil, check, r.realCopy(cached), opts))
}

// GuaranteedUpdate implements storage.Interface.
func (r *Renumbered) GuaranteedUpdate(ctx context.Context, key string, out runtime.Object, ignoreNotFound bool,
	preconditions *storage.Preconditions, tryUpdate storage.UpdateFunc, cached runtime.Object) error {
	defer mapObject(out, r.Number)
	update := func(object runtime.Object, about storage.ResponseMeta) (runtime.Object, *uint64, error) {
		object, about.ResourceVersion = r.numberedCopy(object), uint64(r.Number(int64(about.ResourceVersion)))
		if err := preconditions.Check(r.Prefix+key, object); err != nil {
			return nil, nil, err
		}
		return tryUpdate(object, about)
	}
	return r.numbered(r.Interface.GuaranteedUpdate(ctx, key, out, ignoreNotFound, nil, update, r.realCopy(cached)))
}

// Get implements storage.Interface.
func (r *Renumbered) Get(ctx context.Context, key string, opts storage.GetOptions, out runtime.Object) error {
	defer mapObject(out, r.Number)
	opts.ResourceVersion = mapVersion(opts.ResourceVersion, r.Real)
	return r.numbered(r.Interface.Get(ctx, key, opts, out))
}

// GetList implements storage.Interface.
func (r *Renumbered) GetList(ctx context.Context, key string, opts storage.ListOptions, out runtime.Object) error {
	opts.ResourceVersion = mapVersion(opts.ResourceVersion, r.Real)
	opts.Predicate.Continue = mapToken(opts.Predicate.Continue, r.Real)
	if err := r.Interface.GetList(ctx, key, opts, out); err != nil {
		return err
	}
	list := out.(*example.PodList)
	for i := range list.Items {
		mapObject(&list.Items[i], r.Number)
	}
	list.ResourceVersion, list.Continue = mapVersion(list.ResourceVersion, r.Number), mapToken(list.Continue, r.Number)
	return nil
}

// Watch implements storage.Interface.
func (r *Renumbered) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	// A number that is still to come has no revision yet. Its watch starts now, and passes over the changes up to it.
	passed := revision.Revision(0)
	opts.ResourceVersion = mapVersion(opts.ResourceVersion, func(number int64) int64 {
		r.mu.Lock()
		last := int64(len(r.revisions))
		r.mu.Unlock()
		if number > last && (opts.SendInitialEvents == nil || !*opts.SendInitialEvents) {
			passed, number = revision.Revision(number), last
		}
		return r.Real(number)
	})
	w, err := r.Interface.Watch(ctx, key, opts)
	if err != nil {
		return nil, err
	}
	return watch.Filter(w, func(event watch.Event) (watch.Event, bool) {
		mapObject(event.Object, r.Number)
		return event, passed == 0 || event.Type == watch.Error || RevisionOf(event.Object) > passed
	}), nil
}

// GetCurrentResourceVersion implements storage.Interface.
func (r *Renumbered) GetCurrentResourceVersion(ctx context.Context) (uint64, error) {
	current, err := r.Interface.GetCurrentResourceVersion(ctx)
	return uint64(r.Number(int64(current))), err
}

// CompactRevision implements storage.Interface.
func (r *Renumbered) CompactRevision() int64 { return r.Number(r.Interface.CompactRevision()) }
