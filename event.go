package spannerstore

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	utilfeature "k8s.io/apiserver/pkg/util/feature"

	"github.com/spannerstore/spannerstore/internal/table"
)

// decodedChange has an event with no object if the predicate hides the change.
type decodedChange struct {
	event watch.Event
	err   error
}

// decodeAll works in parallel where it may, as decoding can call a conversion webhook.
func (w *watcher) decodeAll(ctx context.Context, changes []table.Change) []decodedChange {
	decoded := make([]decodedChange, len(changes))
	parallel := len(changes) > 1 && utilfeature.DefaultFeatureGate.Enabled(features.ConcurrentWatchObjectDecode)
	var workers sync.WaitGroup
	for i := range changes {
		work := func() { decoded[i].event, decoded[i].err = w.eventOf(ctx, &changes[i]) }
		if parallel {
			workers.Go(work)
		} else {
			work()
		}
	}
	workers.Wait()
	return decoded
}

// eventOf applies the predicate to both sides of a change. An object that leaves
// is reported as it last was, at the revision of the change.
func (w *watcher) eventOf(ctx context.Context, change *table.Change) (watch.Event, error) {
	if change.Kind == table.Deleted && w.namesDeletions {
		return w.namedDeletion(change)
	}
	var now, before runtime.Object
	var err error
	if change.Kind != table.Deleted {
		if now, err = w.decodeIfMatching(ctx, change, change.Value); err != nil {
			return watch.Event{}, err
		}
	}
	if change.Kind == table.Updated && w.opts.Predicate.Empty() {
		return watch.Event{Type: watch.Modified, Object: now}, nil
	}
	if change.Kind != table.Created {
		before, err = w.decodeIfMatching(ctx, change, change.Previous)
		if change.Kind == table.Deleted && isCorrupt(err) {
			// The reason tells the watch cache to list again, now that the object is gone.
			err = storeReadError(fmt.Sprintf("saw a DELETED event, but object data is corrupt: %v", err))
		}
		if err != nil {
			return watch.Event{}, err
		}
	}
	switch {
	case now != nil && before != nil:
		return watch.Event{Type: watch.Modified, Object: now}, nil
	case now != nil:
		return watch.Event{Type: watch.Added, Object: now}, nil
	default:
		return watch.Event{Type: watch.Deleted, Object: before}, nil
	}
}

// namedDeletion spares decrypting the last value, for a watch cache that has it.
func (w *watcher) namedDeletion(change *table.Change) (watch.Event, error) {
	name, namespace, err := w.store.hooks.ReverseKey(strings.TrimPrefix(change.Key, w.store.codec.pathPrefix))
	if err != nil {
		return watch.Event{}, fmt.Errorf("naming the deleted object at %q: %w", change.Key, err)
	}
	object := w.store.newFunc()
	accessor, err := meta.Accessor(object)
	if err != nil {
		return watch.Event{}, err
	}
	accessor.SetName(name)
	accessor.SetNamespace(namespace)
	return watch.Event{Type: watch.Deleted, Object: object}, versioner.UpdateObject(object, uint64(change.Revision))
}

func (w *watcher) decodeIfMatching(ctx context.Context, change *table.Change, stored []byte) (runtime.Object, error) {
	plain, _, err := w.store.codec.unseal(ctx, change.Key, stored)
	if err != nil {
		return nil, err
	}
	object, err := w.store.codec.decode(ctx, plain, change.Revision, func() runtime.Object { return nil })
	if err != nil || !matches(&w.opts.Predicate, object) {
		return nil, err
	}
	return object, nil
}

// decorate applies the hook, and the timestamp that the watch cache asks for.
func (w *watcher) decorate(event watch.Event, key string, received time.Time) watch.Event {
	if wrap := w.store.hooks.WrapWatchObject; wrap != nil {
		event.Object = wrap(event.Object, key)
	}
	if w.opts.RecordTimestamps && !received.IsZero() {
		event.Object = &timedObject{Object: event.Object, received: received}
	}
	return event
}

type timedObject struct {
	runtime.Object
	received time.Time
}

var (
	_ storage.WatchEventWithRecordTime = (*timedObject)(nil)
	_ metav1.ObjectMetaAccessor        = (*timedObject)(nil)
)

func (o *timedObject) RecordTime() time.Time { return o.received }

func (o *timedObject) Unwrap() runtime.Object { return o.Object }

// GetObjectMeta lets the cache's reflector read the resource version before the object is unwrapped.
func (o *timedObject) GetObjectMeta() metav1.Object {
	accessor, _ := meta.Accessor(o.Object) // meta.Accessor reports a nil result as an error itself.
	return accessor
}
