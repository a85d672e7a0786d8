package etcdapi

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// noWatch is the ID in the answer to a request that created none.
	noWatch = -1
	// handOverWait is how long a stream may go unread before it is charged for that.
	handOverWait = 100 * time.Millisecond
	// A stream that fails again on one connection is held for firstHold, and for twice as long each time up to longestHold.
	firstHold   = 250 * time.Millisecond
	longestHold = 32 * time.Second
)

// watchStream is one call of Watch, which carries any number of watches. Each has a
// goroutine, so that one which reads old history does not hold up the others.
//
// A failure that another replica might not have ends the call as Unavailable. etcd's
// client then resumes every watch where it was, and its user notices nothing.
type watchStream struct {
	*call
	// fail ends the call. The first cause counts.
	fail    context.CancelCauseFunc
	failed  <-chan struct{}
	running sync.WaitGroup
	// sending has room for the one goroutine that may send.
	sending chan struct{}

	mu      sync.Mutex
	watches map[int64]*watch
	nextID  int64
}

// Watch serves a client's requests in order, as it matches answers to them by order.
func (s *service) Watch(stream pb.Watch_WatchServer) error {
	ctx, fail := context.WithCancelCause(stream.Context())
	w := &watchStream{call: callOf(ctx), fail: fail, failed: ctx.Done(), sending: make(chan struct{}, 1), watches: map[int64]*watch{}}
	defer w.running.Wait()
	defer fail(nil)
	defer context.AfterFunc(s.draining, func() { fail(refusal{rpctypes.ErrGRPCStopped}) })()

	requests := make(chan *pb.WatchRequest)
	// Recv returns only once this handler has, so the server waits for that goroutine.
	s.goroutines.Go(func() { w.receive(ctx, requests) })
	ticker := time.NewTicker(s.backend.ProgressInterval)
	defer ticker.Stop()
	for {
		var err error
		select {
		case <-ctx.Done():
			w.holdBack(context.Cause(ctx))
			return context.Cause(ctx)
		case request := <-requests:
			err = w.serve(ctx, request)
		case <-ticker.C:
			err = w.tick()
		}
		if err != nil && ctx.Err() == nil {
			w.failOver(err)
		}
	}
}

// failOverError ends a stream for a cause that another replica might not have.
type failOverError struct{ error }

func (f failOverError) Unwrap() error { return f.error }

func (w *watchStream) failOver(cause error) {
	w.fail(failOverError{refuse(codes.Unavailable, w.explain(cause))})
}

// holdBack slows a client that has found no better replica. etcd's own would open a new stream at once.
func (w *watchStream) holdBack(cause error) {
	if !errors.As(cause, &failOverError{}) {
		return
	}
	earlier := w.connection.watchFailures.Add(1) - 1
	if earlier == 0 {
		return
	}
	hold, failing := time.After(min(firstHold<<min(earlier-1, 16), longestHold)), false
	for {
		// The hold ends early once the replica is well again.
		wasFailing := failing
		failing = w.server.backend.Servable() != nil
		if wasFailing && !failing {
			return
		}
		select {
		case <-time.After(firstHold):
			continue
		case <-hold:
		case <-w.ctx.Done():
		case <-w.server.draining.Done():
		}
		return
	}
}

func (w *watchStream) receive(ctx context.Context, requests chan<- *pb.WatchRequest) {
	for ctx.Err() == nil {
		request := &pb.WatchRequest{}
		err := w.RecvMsg(request)
		if errors.Is(err, io.EOF) {
			// A client that has no more to ask still gets its events.
			return
		}
		if err == nil {
			err = w.handOver(ctx, request, requests)
		}
		if err != nil {
			w.stopReading(err)
		}
	}
}

// stopReading ends the call. It cannot end behind a response that its client does not
// take, and what the client went on sending would be charged to nobody. The connection goes then.
func (w *watchStream) stopReading(cause error) {
	w.fail(cause)
	if len(w.sending) > 0 && w.ctx.Err() == nil {
		w.connection.drop(reasonStalled, cause)
	}
}

func (w *watchStream) handOver(ctx context.Context, request *pb.WatchRequest, requests chan<- *pb.WatchRequest) error {
	select {
	case requests <- request:
		return nil
	case <-ctx.Done():
		return nil
	case <-time.After(handOverWait):
	}
	return w.whileUnread(func() error {
		select {
		case requests <- request:
		case <-ctx.Done():
		}
		return nil
	})
}

func (w *watchStream) serve(ctx context.Context, request *pb.WatchRequest) error {
	switch {
	case request.GetCreateRequest() != nil:
		return w.create(ctx, request.GetCreateRequest())
	case request.GetCancelRequest() != nil:
		w.cancel(request.GetCancelRequest().WatchId)
	case request.GetProgressRequest() != nil:
		// The client may know a revision that this replica has yet to hear of.
		heads, err := w.server.engine.Heads(ctx)
		if err != nil {
			return err
		}
		w.server.engine.Await(heads.Revision)
		w.each(func(one *watch) { one.askProgress(heads.Revision) })
	}
	return nil
}

func (w *watchStream) tick() error {
	w.each(func(one *watch) {
		if one.request.ProgressNotify {
			one.askProgress(1)
		}
	})
	return w.server.backend.Servable()
}

func (w *watchStream) each(do func(*watch)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, one := range w.watches {
		do(one)
	}
}

func (w *watchStream) create(ctx context.Context, request *pb.WatchCreateRequest) error {
	if err := w.server.backend.Servable(); err != nil {
		return err
	}
	if len(request.Key) == 0 {
		request.Key = []byte{0}
	}
	one := &watch{stream: w, request: request, standing: w.tenant.memory.standing.NewClaim(), events: w.tenant.memory.answers.NewClaim()}
	if err := w.admit(one); err != nil {
		w.sendRefused(err)
		return nil
	}
	err := w.withKeys(ctx, func() error {
		one.keys = w.keys
		return one.ask(ctx)
	})
	created := &pb.WatchResponse{Header: w.server.header(one.granted.Current), WatchId: one.id, Created: true}
	if err == nil {
		w.connection.watchFailures.Store(0)
		w.send(created)
		w.start(ctx, one)
		return nil
	}
	one.giveBack()
	switch _, answer := w.classify(err); {
	case errors.Is(err, table.ErrBelowFloor):
		w.send(created)
		w.sendCompacted(one.id, one.granted.FirstChange())
	case answer != nil, errors.Is(err, errEmptyRange):
		w.sendRefused(err)
	default:
		return err
	}
	return nil
}

var errEmptyRange = errors.New("mvcc: watcher range is empty")

// ask gets the cluster's leave.
func (w *watch) ask(ctx context.Context) error {
	keys, err := w.keys.storedRange(w.request.Key, w.request.RangeEnd)
	switch {
	case err != nil:
		return err
	case !w.keys.Holds(keys):
		return engine.ErrOutside
	case keys.Empty():
		return errEmptyRange
	}
	w.granted, err = w.keys.WatchFrom(ctx, keys, revision.Revision(w.request.StartRevision))
	if err == nil || errors.Is(err, table.ErrBelowFloor) {
		w.stream.number(w)
	}
	return err
}

// admit takes one of the tenant's watches, unless it returns the reason to refuse the request.
func (w *watchStream) admit(one *watch) error {
	request := one.request
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case request.StartRevision < 0:
		return rpctypes.ErrCompacted
	case len(request.Key) > table.MaxKeyBytes || len(request.RangeEnd) > table.MaxKeyBytes+1 || len(request.Filters) > maxFilters:
		return errTooLarge
	case request.WatchId < 0 || request.WatchId > 0 && w.watches[request.WatchId] != nil:
		return errors.New("mvcc: duplicate watch ID provided on the WatchStream")
	case !w.tenant.watches.TryAcquire(1):
		return errTooMany
	// A watch keeps its keys as the client named them, and as they are stored.
	case !one.standing.TryResize(watchBytes + 2*int64(len(request.Key)+len(request.RangeEnd))):
		one.giveBack()
		return errNoMemory
	}
	return nil
}

// number gives a watch the ID that it asked for, or else the next free one.
func (w *watchStream) number(one *watch) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if one.id = one.request.WatchId; one.id != 0 {
		return
	}
	for w.watches[w.nextID] != nil {
		w.nextID++
	}
	one.id = w.nextID
	w.nextID++
}

// cancel answers once the watch has sent its last event. etcd ignores an unknown ID too.
func (w *watchStream) cancel(id int64) {
	w.mu.Lock()
	one := w.watches[id]
	w.mu.Unlock()
	if one == nil {
		return
	}
	one.stop()
	<-one.stopped
	w.send(&pb.WatchResponse{Header: w.server.lastHeader(), WatchId: id, Canceled: true})
}

func (w *watchStream) sendRefused(cause error) {
	reason := cmp.Or(w.turnAway(cause), cause)
	w.send(&pb.WatchResponse{Header: w.server.lastHeader(), WatchId: noWatch, Created: true, Canceled: true, CancelReason: reason.Error()})
}

func (w *watchStream) sendCompacted(id int64, first revision.Revision) {
	w.send(&pb.WatchResponse{Header: w.server.header(0), WatchId: id, Canceled: true, CompactRevision: int64(first)})
}

// send waits while the client does not read. Its failure ends the call, after which it sends nothing.
func (w *watchStream) send(response *pb.WatchResponse) {
	w.sending <- struct{}{}
	defer func() { <-w.sending }()
	select {
	case <-w.failed:
	default:
		if err := w.SendMsg(response); err != nil {
			w.fail(err)
		}
	}
}
