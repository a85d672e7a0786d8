package etcdapi

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/spannerstore/spannerstore/internal/budget"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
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
	keys         keyspace
	granted      engine.Watch
	subscription Subscription
	stop         context.CancelFunc
	stopped      chan struct{}
	// standing is what the watch itself is charged, and events what those on their way are.
	standing, events budget.Claim

	// reported is the revision that the client would resume after, and goal the highest that it has asked to hear of.
	reported, goal atomic.Int64
}

// start runs a watch that has been admitted.
func (w *watchStream) start(ctx context.Context, one *watch) {
	audience := history.ForClient
	if one.request.ProgressNotify {
		audience = history.ForWatchCache
	}
	one.subscription, one.stopped = w.server.backend.Subscribe(one.granted, audience), make(chan struct{})
	one.reported.Store(int64(one.granted.After()))
	ctx, one.stop = context.WithCancel(ctx)
	w.mu.Lock()
	w.watches[one.id] = one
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
	w.giveBack()
	w.stop()
	close(w.stopped)
}

// giveBack undoes admit.
func (w *watch) giveBack() {
	w.stream.tenant.watches.Release(1)
	w.standing.Release()
	w.events.Release()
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
		if sent := w.sendSome(ctx, changes); !sent && progress != 0 {
			// It comes again after the rest.
			w.subscription.ReportProgressUpTo(progress)
			continue
		}
		if rev := int64(progress); rev > w.reported.Load() || rev > 0 && rev >= w.goal.Load() {
			w.reported.Store(rev)
			w.stream.send(&pb.WatchResponse{Header: w.stream.server.header(progress), WatchId: w.id})
		}
	}
}

// resumableFrom returns the floor, if that is what the watch has met. Spanner does
// not say how far back its versions go, so otherwise only the present is certain.
func (w *watch) resumableFrom() revision.Revision {
	wanted := revision.Revision(w.reported.Load() + 1)
	if first := w.granted.FirstChange(); wanted < first {
		return first
	}
	return max(w.stream.server.engine.LastHeads().Revision, wanted+1)
}

// sendSome sends one response, or waits for the memory to, and reports whether that was all the changes.
// It puts the others back, so a watch never holds a change that it is not charged for.
func (w *watch) sendSome(ctx context.Context, changes []table.Change) (all bool) {
	// After a wait, the response is cut to the memory that came.
	count, bytes := fitting(changes, cmp.Or(w.events.Bytes(), 2*responseBytes))
	fits := bytes <= smallMessage || w.events.Bytes() > 0 || w.events.TryResize(bytes)
	if !fits {
		count = 0
	}
	if count < len(changes) {
		w.subscription.PutBack(changes[count].Revision)
	}
	if !fits {
		_ = w.events.Await(ctx, bytes) // Next fails too.
		return false
	}
	defer w.events.Release()
	var events []*mvccpb.Event
	for i := range changes[:count] {
		if !w.filters(&changes[i]) {
			events = append(events, w.eventOf(&changes[i]))
		}
	}
	if len(events) > 0 {
		last := events[len(events)-1].Kv.ModRevision
		w.reported.Store(last)
		w.stream.send(&pb.WatchResponse{Header: w.stream.server.header(revision.Revision(last)), WatchId: w.id, Events: events})
	}
	return count == len(changes)
}

// fitting returns how many changes take up to so much memory, and at least one. Each is there twice while it is sent.
func fitting(changes []table.Change, most int64) (count int, bytes int64) {
	for ; count < len(changes) && (count == 0 || bytes+2*changes[count].Size() <= most); count++ {
		bytes += 2 * changes[count].Size()
	}
	return count, bytes
}

func (w *watch) filters(change *table.Change) bool {
	if change.Kind == table.Deleted {
		return slices.Contains(w.request.Filters, pb.WatchCreateRequest_NODELETE)
	}
	return slices.Contains(w.request.Filters, pb.WatchCreateRequest_NOPUT)
}

func (w *watch) eventOf(change *table.Change) *mvccpb.Event {
	event := &mvccpb.Event{Kv: w.keys.show(&table.Row{Key: change.Key, Value: change.Value, Revision: change.Revision})}
	switch change.Kind {
	case table.Created:
		// This is how a client tells a creation.
		event.Kv.CreateRevision, event.Kv.Version = event.Kv.ModRevision, 1
		return event
	case table.Deleted:
		event.Type = mvccpb.Event_DELETE
	case table.Updated:
	}
	if w.request.PrevKv {
		event.PrevKv = w.keys.show(&table.Row{Key: change.Key, Value: change.Previous})
	}
	return event
}
