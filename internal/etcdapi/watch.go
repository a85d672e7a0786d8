package etcdapi

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// responseBytes bounds a response of several events. etcd needs fragments as it keeps a
	// revision's events together. Here each has its own, so every response is whole.
	responseBytes = 1 << 20
	maxFilters    = 16
)

// watch turns a subscription into responses.
type watch struct {
	stream       *watchStream
	id           int64
	request      *pb.WatchCreateRequest
	subscription Subscription
	stop         context.CancelFunc
	stopped      chan struct{}

	// reported is the revision that the client would resume after, and goal the highest that it has asked to hear of.
	reported, goal atomic.Int64
}

// start runs a watch that has been admitted.
func (w *watchStream) start(ctx context.Context, id int64, request *pb.WatchCreateRequest, keys table.Range, after revision.Revision) {
	reader := feed.Reader{Tenant: w.tenant.name}
	if request.ProgressNotify {
		reader.Audience = feed.ForWatchCache
	}
	one := &watch{stream: w, id: id, request: request, subscription: w.server.backend.Subscribe(keys, after, reader), stopped: make(chan struct{})}
	one.reported.Store(int64(after))
	ctx, one.stop = context.WithCancel(ctx)
	w.mu.Lock()
	w.watches[id] = one
	w.mu.Unlock()
	w.tenant.metrics.Watches.Inc()
	w.tenant.caches.add(one)
	w.running.Go(func() {
		defer one.release()
		one.run(ctx)
	})
}

func (w *watch) release() {
	t := w.stream.tenant
	t.caches.remove(w)
	w.stream.mu.Lock()
	delete(w.stream.watches, w.id)
	w.stream.mu.Unlock()
	// Nothing can ask for progress any more, which would register the subscription again.
	w.subscription.Close()
	t.metrics.Watches.Dec()
	t.watches.Release(1)
	w.stop()
	close(w.stopped)
}

// askProgress is answered for each watch alone. One answer for the whole stream
// would have to wait for its slowest watch, and hold the others back meanwhile.
func (w *watch) askProgress(goal revision.Revision) {
	if int64(goal) > w.goal.Load() {
		w.goal.Store(int64(goal))
	}
	w.subscription.ReportProgressUpTo(goal)
}

func (w *watch) run(ctx context.Context) {
	for {
		changes, progress, err := w.subscription.Next(ctx)
		switch {
		case ctx.Err() != nil:
			return
		case errors.Is(err, table.ErrHistoryGone):
			w.stream.sendCompacted(w.id, w.resumableFrom())
			return
		case err != nil:
			w.stream.failOver(err)
			return
		}
		w.sendEvents(changes)
		if rev := int64(progress); rev > w.reported.Load() || rev > 0 && rev >= w.goal.Load() {
			w.reported.Store(rev)
			w.stream.send(&pb.WatchResponse{Header: w.stream.server.header(progress), WatchId: w.id})
		}
	}
}

// resumableFrom returns the floor, if that is what the watch has met. Spanner does
// not say how far back its versions go, so otherwise only the present is certain.
func (w *watch) resumableFrom() revision.Revision {
	heads, wanted := w.stream.server.store.LastHeads(), revision.Revision(w.reported.Load()+1)
	if first := firstWatchable(heads); wanted < first {
		return first
	}
	return max(heads.Revision, wanted+1)
}

func (w *watch) sendEvents(changes []table.Change) {
	var events []*mvccpb.Event
	bytes := int64(0)
	flush := func() {
		if len(events) > 0 {
			last := events[len(events)-1].Kv.ModRevision
			w.reported.Store(last)
			w.stream.send(&pb.WatchResponse{Header: w.stream.server.header(revision.Revision(last)), WatchId: w.id, Events: events})
		}
		events, bytes = nil, 0
	}
	for i := range changes {
		change, filter := &changes[i], pb.WatchCreateRequest_NOPUT
		if change.Kind == table.Deleted {
			filter = pb.WatchCreateRequest_NODELETE
		}
		if slices.Contains(w.request.Filters, filter) {
			continue
		}
		if bytes+change.Size() > responseBytes {
			flush()
		}
		events, bytes = append(events, eventOf(change, w.request.PrevKv)), bytes+change.Size()
	}
	flush()
}

func eventOf(change *table.Change, withPrevious bool) *mvccpb.Event {
	event := &mvccpb.Event{Kv: keyValue(&table.Row{Key: change.Key, Value: change.Value, Revision: change.Revision})}
	switch change.Kind {
	case table.Created:
		// This is how a client tells a creation.
		event.Kv.CreateRevision, event.Kv.Version = event.Kv.ModRevision, 1
		return event
	case table.Deleted:
		event.Type = mvccpb.Event_DELETE
	case table.Updated:
	}
	if withPrevious {
		event.PrevKv = keyValue(&table.Row{Key: change.Key, Value: change.Previous})
	}
	return event
}
