package etcdapi

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// noWatch is the ID in the answer to a request that created none.
const noWatch = -1

// watchStream is one call of Watch, which carries any number of watches. Each has a
// goroutine, so that one which reads old history does not hold up the others.
//
// A failure that another replica might not have ends the call as Unavailable. etcd's
// client then resumes every watch where it was, and its user notices nothing.
type watchStream struct {
	server *Server
	tenant *tenant
	call   pb.Watch_WatchServer
	// fail ends the call. The first cause counts.
	fail    context.CancelCauseFunc
	running sync.WaitGroup
	// sending has room for the one goroutine that may send.
	sending chan struct{}

	mu      sync.Mutex
	watches map[int64]*watch
	nextID  int64
}

// Watch serves a client's requests in order, as it matches answers to them by order.
func (s *service) Watch(call pb.Watch_WatchServer) error {
	ctx, fail := context.WithCancelCause(call.Context())
	w := &watchStream{server: s.Server, tenant: tenantOf(ctx), call: call, fail: fail, sending: make(chan struct{}, 1), watches: map[int64]*watch{}}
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

func (w *watchStream) failOver(cause error) {
	w.fail(refuse(codes.Unavailable, w.tenant.explain(cause)))
}

func (w *watchStream) receive(ctx context.Context, requests chan<- *pb.WatchRequest) {
	for {
		request, err := w.call.Recv()
		if errors.Is(err, io.EOF) {
			// A client that has no more to ask still gets its events.
			return
		}
		if err != nil {
			w.fail(refusal{err})
			return
		}
		select {
		case requests <- request:
		case <-ctx.Done():
			return
		}
	}
}

func (w *watchStream) serve(ctx context.Context, request *pb.WatchRequest) error {
	switch {
	case request.GetCreateRequest() != nil:
		return w.create(ctx, request.GetCreateRequest())
	case request.GetCancelRequest() != nil:
		w.cancel(request.GetCancelRequest().WatchId)
	case request.GetProgressRequest() != nil:
		// The client may know a revision that this replica has yet to hear of.
		heads, err := w.server.store.Heads(ctx)
		if err != nil {
			return err
		}
		w.server.backend.Await(heads.Revision)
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
	keys, id, err := w.admit(request)
	if err != nil {
		w.send(&pb.WatchResponse{Header: w.server.lastHeader(), WatchId: noWatch, Created: true, Canceled: true, CancelReason: err.Error()})
		return nil
	}
	current, first, err := w.watchable(ctx, keys, revision.Revision(request.StartRevision))
	if err != nil {
		w.tenant.watches.Release(1)
		return err
	}
	after := current
	if request.StartRevision > 0 {
		after = revision.Revision(request.StartRevision) - 1
	}
	w.send(&pb.WatchResponse{Header: w.server.header(current), WatchId: id, Created: true})
	if after+1 < first {
		w.tenant.watches.Release(1)
		w.sendCompacted(id, first)
		return nil
	}
	w.start(ctx, id, request, keys, after)
	return nil
}

// admit takes one of the tenant's watches, unless it returns the reason to refuse the request.
func (w *watchStream) admit(request *pb.WatchCreateRequest) (keys table.Range, id int64, err error) {
	if len(request.Key) == 0 {
		request.Key = []byte{0}
	}
	if keys, err = w.tenant.storedRange(request.Key, request.RangeEnd); err != nil {
		return keys, 0, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	switch id = request.WatchId; {
	case request.StartRevision < 0:
		return keys, 0, rpctypes.ErrCompacted
	case keys.Empty():
		return keys, 0, errors.New("mvcc: watcher range is empty")
	case len(request.Key) > table.MaxKeyBytes || len(request.RangeEnd) > table.MaxKeyBytes+1 || len(request.Filters) > maxFilters:
		// A watch keeps its request for as long as it runs.
		return keys, 0, rpctypes.ErrGRPCRequestTooLarge
	case id < 0 || id > 0 && w.watches[id] != nil:
		return keys, 0, errors.New("mvcc: duplicate watch ID provided on the WatchStream")
	case !w.tenant.watches.TryAcquire(1):
		return keys, 0, rpctypes.ErrGRPCRequestTooManyRequests
	case id == 0:
		for w.watches[w.nextID] != nil {
			w.nextID++
		}
		id = w.nextID
		w.nextID++
	}
	return keys, id, nil
}

// watchable returns the current revision, and a bound that tells whether a watch may begin at start.
func (w *watchStream) watchable(ctx context.Context, keys table.Range, start revision.Revision) (current, first revision.Revision, err error) {
	heads, err := w.server.store.Heads(ctx)
	if err != nil {
		return 0, 0, err
	}
	var own revision.Revision
	if 0 < start && start < heads.Revision {
		own, _, err = w.tenant.ownFloor(ctx)
	}
	first = max(firstWatchable(heads), own)
	if start >= first && !heads.Serves(max(start-1, heads.Floor), keys) {
		// The revision is from before an import, or from another store.
		first = max(heads.Revision, start) + 1
	}
	return heads.Revision, first, err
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

func (w *watchStream) sendCompacted(id int64, first revision.Revision) {
	w.send(&pb.WatchResponse{Header: w.server.header(0), WatchId: id, Canceled: true, CompactRevision: int64(first)})
}

// send waits while the client does not read. Its failure ends the call.
func (w *watchStream) send(response *pb.WatchResponse) {
	w.sending <- struct{}{}
	defer func() { <-w.sending }()
	if err := w.call.Send(response); err != nil {
		w.fail(refusal{err})
	}
}
