package etcdapi

import (
	"cmp"
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/spannerstore/spannerstore/internal/budget"
	"github.com/spannerstore/spannerstore/internal/engine"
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
	allowed      engine.Watch
	subscription Subscription
	stop         context.CancelFunc
	stopped      chan struct{}
	// standing is the charge for the watch itself, and events that for the events on their way.
	standing, events budget.Claim
	// reported is the revision that the client would resume after.
	reported revision.Revision
}

// start runs a watch that has been admitted.
func (w *watchStream) start(ctx context.Context, one *watch) {
	one.subscription = w.server.backend.Broadcaster.Subscribe(one.allowed, one.request.ProgressNotify, w.connection)
	one.reported, one.stopped = one.allowed.After, make(chan struct{})
	ctx, one.stop = context.WithCancel(ctx)
	w.mu.Lock()
	w.watches[one.id] = one
	w.mu.Unlock()
	w.tenant.metrics.Watches.Inc()
	w.running.Go(func() {
		defer one.release()
		one.run(ctx)
	})
}

func (w *watch) release() {
	w.stream.mu.Lock()
	delete(w.stream.watches, w.id)
	w.stream.mu.Unlock()
	// The stream cannot request progress after this point.
	w.subscription.Close()
	w.stream.tenant.metrics.Watches.Dec()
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
		all := w.sendSome(ctx, changes)
		switch {
		case progress == 0:
		case all:
			w.reported = progress
			w.stream.send(&pb.WatchResponse{Header: w.stream.server.header(progress), WatchId: w.id})
		default:
			// It must follow the changes that were put back.
			w.subscription.RequestProgress(progress)
		}
	}
}

// resumableFrom returns the floor, if that is what the watch has met. Spanner does
// not say how far back its versions go, so otherwise only the present is certain.
func (w *watch) resumableFrom() revision.Revision {
	wanted := w.reported + 1
	if first := w.allowed.FirstChange(); wanted < first {
		return first
	}
	return max(w.stream.server.engine.LastRevisions().Revision, wanted+1)
}

// sendSome sends one response, or waits for the memory to, and reports whether that was all the changes.
// It puts the others back, so a watch never keeps a change that it is not charged for.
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
		w.reported = revision.Revision(events[len(events)-1].Kv.ModRevision)
		w.stream.send(&pb.WatchResponse{Header: w.stream.server.header(w.reported), WatchId: w.id, Events: events})
	}
	return count == len(changes)
}

// fitting returns how many changes fit in most bytes, and at least one. Each is in memory twice while it is sent.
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
