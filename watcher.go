package spannerstore

import (
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	etcdmetrics "k8s.io/apiserver/pkg/storage/etcd3/metrics"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	utilflowcontrol "k8s.io/apiserver/pkg/util/flowcontrol"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// resultBuffer is small because each event in it is a decoded object.
const resultBuffer = 10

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

	cursor *cursor
	// reported is the revision that the client would resume from.
	reported revision.Revision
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
		return nil, apierrors.NewInternalError(errors.New(predicateWithoutPrevious))
	}
	w.namesDeletions = omitsPrevious(opts) && s.hooks.ReverseKey != nil && s.newFunc != nil
	if start == 0 && !w.initialEvents && ctx.Err() == nil {
		// "From now" must include every write made after this call returns.
		state, err := s.backend.engine.Heads(ctx)
		if err != nil {
			return nil, translate(ctx, err)
		}
		start = state.Revision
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

// audience goes by the request for progress, which only a watch cache makes.
func (w *watcher) audience() history.Audience {
	if w.opts.ProgressNotify {
		return history.ForWatchCache
	}
	return history.ForClient
}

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
	w.cursor = w.store.backend.newCursor(initial.Watch, w.audience())
	defer w.cursor.close()
	w.reported = initial.Watch.After()
	var tick <-chan time.Time
	if w.opts.ProgressNotify {
		defer w.store.progress.join(w.cursor.subscription)()
		ticker := time.NewTicker(w.store.backend.config.ProgressInterval)
		defer ticker.Stop()
		tick = ticker.C
	}
	if w.initialEvents {
		if err := w.sendInitialEvents(ctx, initial); err != nil {
			return err
		}
	}
	return w.follow(ctx, tick)
}

func (w *watcher) follow(ctx context.Context, tick <-chan time.Time) error {
	for {
		next, err := w.cursor.next(ctx, tick)
		if err == nil {
			err = w.sendChanges(ctx, next.changes, time.Now())
		}
		if err == nil && (next.asked || next.progress > w.reported) {
			err = w.sendBookmark(ctx, next.progress, false)
		}
		if err != nil {
			return err
		}
	}
}

// sendChanges sends the events of changes, in order. received is zero for initial events.
func (w *watcher) sendChanges(ctx context.Context, changes []table.Change, received time.Time) error {
	for len(changes) > 0 {
		// Decoding ahead of a client that does not read would only hold memory.
		group := changes[:min(len(changes), max(resultBuffer-len(w.result), 1))]
		changes = changes[len(group):]
		for i, decoded := range w.decodeAll(ctx, group) {
			change := &group[i]
			w.store.noteSize(change.Key, change.Revision, len(change.Value))
			if !received.IsZero() {
				etcdmetrics.RecordEtcdEvent(w.store.resource)
			}
			if decoded.err != nil {
				return decoded.err
			}
			if decoded.event.Object == nil {
				continue
			}
			w.eventBytes = len(change.Value) + len(change.Previous)
			if err := w.send(ctx, w.decorate(decoded.event, change.Key, received)); err != nil {
				return err
			}
			w.reported = max(w.reported, change.Revision)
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
	w.reported = rev
	return w.send(ctx, event)
}

// send prefers the buffer to cancellation, so that what fits outlives Stop.
func (w *watcher) send(ctx context.Context, event watch.Event) error {
	select {
	case w.result <- event:
		return nil
	default:
	}
	held, broadcaster := int64((resultBuffer+1)*w.eventBytes), w.store.backend.broadcaster
	broadcaster.charge(held)
	defer broadcaster.charge(-held)
	select {
	case w.result <- event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
