package spannerstore

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	etcdmetrics "k8s.io/apiserver/pkg/storage/etcd3/metrics"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	utilflowcontrol "k8s.io/apiserver/pkg/util/flowcontrol"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// resultBuffer is small because each event in it is a decoded object.
	resultBuffer = 10
	// A page of initial events stays in memory until the client has read it, so pages shrink to this while many wait.
	leastPageBytes = 256 << 10
)

// watcher is one watch. Its goroutine sends the initial events, then every
// change after them, and closes result. If it ends for any reason but the
// caller's, its last event is an ERROR.
type watcher struct {
	store *store
	key   string
	opts  storage.ListOptions
	// initialEvents is whether the watch starts with the current objects.
	initialEvents bool
	// namesDeletions is whether a deleted object is sent with only its name.
	namesDeletions bool
	result         chan watch.Event
	stop           context.CancelFunc

	// eventBytes is the size of the last change sent. With the old value in it,
	// it allows for an object being larger decoded than stored.
	eventBytes int
}

func (s *store) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	key, err := s.codec.storageKey(key, opts.Recursive)
	if err != nil {
		return nil, err
	}
	start, err := parseRevision(opts.ResourceVersion)
	if err != nil {
		return nil, err
	}
	w := &watcher{store: s, key: key, opts: opts, initialEvents: start == 0, result: make(chan watch.Event, resultBuffer)}
	if !utilfeature.DefaultFeatureGate.Enabled(features.WatchList) {
		w.opts.SendInitialEvents = nil
	} else if opts.SendInitialEvents != nil {
		w.initialEvents = *opts.SendInitialEvents
	}
	if s.newFunc == nil && (opts.ProgressNotify || w.endsInitialEvents()) {
		return nil, apierrors.NewInternalError(errors.New("this store has no newFunc, and so cannot make bookmarks"))
	}
	if omitsPrevious(opts) && !opts.Predicate.Empty() {
		return nil, apierrors.NewInternalError(errors.New("watchWithoutPrevKV requires an empty predicate"))
	}
	w.namesDeletions = omitsPrevious(opts) && s.hooks.ReverseKey != nil && s.newFunc != nil
	if start == 0 && !w.initialEvents && ctx.Err() == nil {
		// "From now" must include every write made after this call returns.
		heads, err := s.backend.engine.ReadRevisions(ctx)
		if err != nil {
			return nil, translate(ctx, err)
		}
		start = heads.Revision
	}
	var watching context.Context
	watching, w.stop = context.WithCancel(ctx)
	if err := s.backend.spawn(func() { w.run(watching, start) }); err != nil {
		w.stop()
		return nil, translate(ctx, err)
	}
	utilflowcontrol.WatchInitialized(ctx)
	return w, nil
}

func (w *watcher) ResultChan() <-chan watch.Event { return w.result }

func (w *watcher) Stop() { w.stop() }

// run ends when the caller stops wanting the watch, the store is destroyed, or the watch fails.
func (w *watcher) run(wanted context.Context, start revision.Revision) {
	defer close(w.result)
	defer w.stop()
	ctx, cancel := context.WithCancel(wanted)
	defer cancel()
	defer context.AfterFunc(w.store.alive, cancel)()

	err := w.watch(ctx, start)
	if wanted.Err() != nil {
		return
	}
	if ctx.Err() != nil {
		// Closing must not wait for a client that does not read.
		select {
		case w.result <- watch.Event{Type: watch.Error, Object: watchStatus(wanted, apierrors.NewServiceUnavailable("the storage is closed"))}:
		default:
		}
		return
	}
	klog.V(2).InfoS("A watch is ending in an error", "database", w.store.backend.config.Database, "key", w.key, "err", err)
	_ = w.send(ctx, watch.Event{Type: watch.Error, Object: watchStatus(ctx, err)}) // There is nobody else to tell.
}

// watch always returns an error.
func (w *watcher) watch(ctx context.Context, start revision.Revision) error {
	var initial engine.Snapshot
	var err error
	keys := keysOf(w.key, w.opts.Recursive)
	if w.initialEvents {
		initial, err = w.store.snapshotAtLeast(ctx, keys, start)
	} else {
		initial.Watch, err = w.store.cluster.WatchAfter(ctx, keys, start)
	}
	if err != nil {
		return err
	}
	// Subscribing first keeps the changes that follow the initial events in memory.
	sub := w.store.backend.broadcaster.subscribe(initial.Watch, w.fillsCache(), w.store.directory, nil)
	defer sub.Close()
	if w.initialEvents {
		if err := w.sendInitialEvents(ctx, initial); err != nil {
			return err
		}
	}
	for {
		changes, progress, err := sub.Next(ctx)
		if err == nil {
			err = w.sendChanges(ctx, changes, time.Now())
		}
		if err == nil && progress != 0 {
			err = w.sendBookmark(ctx, progress, false)
		}
		if err != nil {
			return err
		}
	}
}

// sendChanges sends the events of changes, in order. received is zero for initial events.
func (w *watcher) sendChanges(ctx context.Context, changes []table.Change, received time.Time) error {
	for len(changes) > 0 {
		group := changes
		if !w.fillsCache() {
			// Decoding ahead of a client that does not read would only use up memory.
			group = changes[:min(len(changes), max(resultBuffer-len(w.result), 1))]
		}
		changes = changes[len(group):]
		events, failure := decodeAll(group, func(change *table.Change) (watch.Event, error) { return w.eventOf(ctx, change) })
		for i, event := range events {
			change := &group[i]
			w.store.noteSize(change.Key, change.Revision, len(change.Value))
			if !received.IsZero() {
				etcdmetrics.RecordEtcdEvent(w.store.resource)
			}
			if event.Object == nil {
				continue
			}
			w.eventBytes = len(change.Value) + len(change.Previous)
			if err := w.send(ctx, w.decorate(event, change.Key, received)); err != nil {
				return err
			}
		}
		if failure != nil {
			return failure
		}
	}
	return nil
}

func (w *watcher) sendBookmark(ctx context.Context, rev revision.Revision, endsInitialEvents bool) error {
	object := w.store.newFunc()
	if err := versioner.UpdateObject(object, uint64(rev)); err != nil {
		return err
	}
	event := watch.Event{Type: watch.Bookmark, Object: object}
	if endsInitialEvents {
		if err := storage.AnnotateInitialEventsEndBookmark(object); err != nil {
			return err
		}
	} else {
		etcdmetrics.RecordEtcdBookmark(w.store.resource)
	}
	return w.send(ctx, event)
}

// send prefers the buffer to cancellation, so that what fits outlives Stop.
func (w *watcher) send(ctx context.Context, event watch.Event) error {
	select {
	case w.result <- event:
		return nil
	default:
	}
	waiting, broadcaster := int64((resultBuffer+1)*w.eventBytes), w.store.backend.broadcaster
	broadcaster.charge(waiting)
	defer broadcaster.charge(-waiting)
	select {
	case w.result <- event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// fillsCache reports whether the watch is a watch cache's, which alone asks for progress. It reads promptly, and every client waits for it.
func (w *watcher) fillsCache() bool { return w.opts.ProgressNotify }

func (w *watcher) endsInitialEvents() bool {
	return w.initialEvents && w.opts.SendInitialEvents != nil && w.opts.Predicate.AllowWatchBookmarks
}

// sendInitialEvents reads a page at a time, so that no read of Spanner waits for the client.
func (w *watcher) sendInitialEvents(ctx context.Context, snapshot engine.Snapshot) (err error) {
	pages := snapshot.Pages(snapshot.Watch.Keys)
	defer pages.Close()
	if w.fillsCache() {
		var charged int64
		defer func() { w.store.backend.broadcaster.charge(-charged) }()
		pages.ReadAheadIf(func() bool {
			charged = engine.ReadAheadBytes
			w.store.backend.broadcaster.charge(charged)
			return true
		})
	}
	for more := true; more; {
		if more, err = w.sendPage(ctx, pages); err != nil {
			return err
		}
	}
	if !w.endsInitialEvents() {
		return nil
	}
	return w.sendBookmark(ctx, snapshot.Revision, true)
}

func (w *watcher) sendPage(ctx context.Context, pages *engine.Pager) (more bool, err error) {
	broadcaster, least := w.store.backend.broadcaster, int64(leastPageBytes)
	if w.fillsCache() {
		least = table.PageBytes
	}
	reserved := broadcaster.reserve(least, table.PageBytes)
	started := time.Now()
	page, err := pages.Next(ctx, engine.AllRows, reserved)
	etcdmetrics.RecordEtcdRequest("list", w.store.resource, err, started)
	broadcaster.charge(page.Bytes - reserved)
	defer broadcaster.charge(-page.Bytes)
	if err != nil {
		return false, err
	}
	changes := make([]table.Change, len(page.Rows))
	for i, row := range page.Rows {
		changes[i] = table.Change{Key: row.Key, Kind: table.Created, Revision: row.Revision, Value: row.Value}
	}
	return page.More, w.sendChanges(ctx, changes, time.Time{})
}

// eventOf applies the predicate to both sides of a change. An object that leaves is reported as it
// last was, at the revision of the change. The event has no object if the predicate hides the change.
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
