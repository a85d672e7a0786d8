package main

import (
	"bytes"
	"cmp"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"golang.org/x/sync/errgroup"
)

// watchStream queues its responses under the store's lock.
type watchStream struct {
	queued []*pb.WatchResponse
	ready  chan struct{}
}

type watch struct {
	*watchStream
	id, from   int64
	start, end []byte
}

func (w *watchStream) queue(response *pb.WatchResponse) {
	w.queued = append(w.queued, response)
	signal(w.ready)
}

// offer adds an event to the last response if it can, so that a batch goes out as one message.
func (w *watch) offer(event *mvccpb.Event) {
	key := event.Kv.Key
	if event.Kv.ModRevision < w.from || bytes.Compare(key, w.start) < 0 || bytes.Compare(key, w.end) >= 0 {
		return
	}
	if len(w.queued) == 0 || w.queued[len(w.queued)-1].WatchId != w.id || len(w.queued[len(w.queued)-1].Events) == 0 {
		w.queue(&pb.WatchResponse{WatchId: w.id})
	}
	last := w.queued[len(w.queued)-1]
	last.Header, last.Events = header(event.Kv.ModRevision), append(last.Events, event)
}

// publish needs the store's lock.
func (s *server) publish(through int64) {
	for ; s.published < through; s.published++ {
		for w := range s.watches {
			w.offer(s.events[s.published-1])
		}
	}
}

func (s *server) Watch(rpc pb.Watch_WatchServer) error {
	stream := &watchStream{ready: make(chan struct{}, 1)}
	defer s.cancel(stream, func(*watch) bool { return true })
	group, ctx := errgroup.WithContext(rpc.Context())
	group.Go(func() error {
		for id := int64(0); ; id++ {
			request, err := rpc.Recv()
			if err != nil {
				return err
			}
			if cancel := request.GetCancelRequest(); cancel != nil {
				s.cancel(stream, func(w *watch) bool { return w.id == cancel.WatchId })
			} else {
				s.createOrReport(stream, id, request.GetCreateRequest())
			}
		}
	})
	group.Go(func() error {
		for {
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-stream.ready:
			}
			s.mu.Lock()
			responses := stream.queued
			stream.queued = nil
			s.mu.Unlock()
			for _, response := range responses {
				if err := rpc.Send(response); err != nil {
					return err
				}
			}
		}
	})
	return group.Wait()
}

// createOrReport reports the whole stream's progress if there is no request to create a watch.
func (s *server) createOrReport(stream *watchStream, id int64, create *pb.WatchCreateRequest) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if create == nil {
		stream.queue(&pb.WatchResponse{Header: header(s.published), WatchId: -1})
		return
	}
	w := &watch{watchStream: stream, id: id, from: cmp.Or(create.StartRevision, s.revision()+1), start: create.Key, end: endOf(create.Key, create.RangeEnd)}
	s.watches[w] = true
	stream.queue(&pb.WatchResponse{Header: header(s.revision()), WatchId: id, Created: true})
	for revision := max(w.from, 2); revision <= s.published; revision++ {
		w.offer(s.events[revision-2])
	}
}

func (s *server) cancel(stream *watchStream, chosen func(*watch) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for w := range s.watches {
		if w.watchStream == stream && chosen(w) {
			delete(s.watches, w)
			stream.queue(&pb.WatchResponse{Header: header(s.published), WatchId: w.id, Canceled: true})
		}
	}
}
