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

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// noWatch is the ID in the answer to a request that created none.
	noWatch = -1
	// handOverWait is how long a stream may go unread before it is charged for that.
	handOverWait = 100 * time.Millisecond
	// The second stream in a row that fails on a connection ends after firstDelay. Each further one waits twice as long, up to longestDelay.
	firstDelay   = 250 * time.Millisecond
	longestDelay = 32 * time.Second
)

// watchStream is one call of Watch, which carries any number of watches. Each has a
// goroutine, so that one which reads old history does not delay the others.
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
	return s.runWatchStream(stream, func(_ context.Context, w *watchStream) requestServer { return w.serve })
}

// requestServer serves one request of a stream. Its error ends the stream.
type requestServer func(context.Context, *pb.WatchRequest) error

// runWatchStream hands each request to what open returns, until the stream ends.
func (s *service) runWatchStream(stream pb.Watch_WatchServer, open func(context.Context, *watchStream) requestServer) error {
	ctx, fail := context.WithCancelCause(stream.Context())
	w := &watchStream{call: callOf(ctx), fail: fail, failed: ctx.Done(), sending: make(chan struct{}, 1), watches: map[int64]*watch{}}
	defer w.running.Wait()
	defer fail(nil)
	defer context.AfterFunc(s.draining, func() { fail(refusal{rpctypes.ErrGRPCStopped}) })()

	serve, requests := open(ctx, w), make(chan *pb.WatchRequest)
	// Recv returns only once this handler has, so the server waits for that goroutine.
	s.goroutines.Go(func() { w.receive(ctx, requests) })
	ticker := time.NewTicker(s.backend.ProgressInterval)
	defer ticker.Stop()
	for {
		var err error
		select {
		case <-ctx.Done():
			w.delayFailure(context.Cause(ctx))
			return context.Cause(ctx)
		case request := <-requests:
			err = serve(ctx, request)
		case <-ticker.C:
			err = s.backend.Servable()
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

// delayFailure slows a client that has found no better replica. etcd's client would open a new stream at once.
func (w *watchStream) delayFailure(cause error) {
	if !errors.As(cause, &failOverError{}) {
		return
	}
	earlier := w.connection.watchFailures.Add(1) - 1
	if earlier == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(w.ctx, min(firstDelay<<min(earlier-1, 16), longestDelay))
	defer cancel()
	defer context.AfterFunc(w.server.draining, cancel)()
	failing := w.server.backend.Servable() != nil
	for pause.For(ctx, firstDelay) {
		wasFailing := failing
		failing = w.server.backend.Servable() != nil
		if wasFailing && !failing {
			return
		}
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

// stopReading ends the call. A call cannot end while its client leaves a response unread, and what
// the client sent meanwhile would be charged to nobody. So in that case it closes the connection.
func (w *watchStream) stopReading(cause error) {
	w.fail(cause)
	if len(w.sending) > 0 && w.ctx.Err() == nil {
		w.connection.drop(reasonStalled, cause)
	}
}

// handOver passes a request to the goroutine of Watch.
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
		return w.requestProgress(ctx)
	}
	return nil
}

// requestProgress is answered for each watch alone. One answer for the whole
// stream would have to wait for its slowest watch, and delay the others meanwhile.
func (w *watchStream) requestProgress(ctx context.Context) error {
	// The client may know a revision that this replica has yet to hear of.
	heads, err := w.server.engine.ReadRevisions(ctx)
	if err != nil {
		return err
	}
	w.server.engine.Await(heads.Revision)
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, one := range w.watches {
		one.subscription.RequestProgress(heads.Revision)
	}
	return nil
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
		keys, err := w.keys.nonEmptyRange(request.Key, request.RangeEnd, errEmptyRange)
		if err == nil {
			one.keys = w.keys
			one.allowed, err = w.keys.WatchFrom(ctx, keys, revision.Revision(request.StartRevision))
		}
		return err
	})
	if err == nil || errors.Is(err, table.ErrBelowFloor) {
		one.id = w.chooseID(request.WatchId)
	}
	created := &pb.WatchResponse{Header: w.server.header(one.allowed.Current), WatchId: one.id, Created: true}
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
		w.sendCompacted(one.id, one.allowed.FirstChange())
	case answer != nil, errors.Is(err, errEmptyRange):
		w.sendRefused(err)
	default:
		return err
	}
	return nil
}

var errEmptyRange = errors.New("mvcc: watcher range is empty")

// admit counts a watch against its tenant's limits, or returns the reason to refuse it.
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

// chooseID returns the ID that a watch asked for, or for zero the next free one.
func (w *watchStream) chooseID(asked int64) int64 {
	if asked != 0 {
		return asked
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.watches[w.nextID] != nil {
		w.nextID++
	}
	w.nextID++
	return w.nextID - 1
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
