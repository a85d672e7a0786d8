package main

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/spannerstore/spannerstore/internal/table"
)

// server is what one address serves. The store's lock guards published and watches.
type server struct {
	pb.UnimplementedKVServer
	pb.UnimplementedWatchServer
	pb.UnimplementedLeaseServer
	pb.UnimplementedMaintenanceServer
	*store

	// behind is signalled by another server's write.
	behind    chan struct{}
	published int64
	watches   map[*watch]bool
}

func (s *store) addServer() {
	s.servers = append(s.servers, &server{store: s, behind: make(chan struct{}, 1), published: s.revision(), watches: map[*watch]bool{}})
}

func (s *server) Txn(_ context.Context, request *pb.TxnRequest) (*pb.TxnResponse, error) {
	w := &write{TxnRequest: request, through: s, answer: make(chan *pb.TxnResponse, 1)}
	s.writes <- w
	return <-w.answer, nil
}

func (s *server) Put(ctx context.Context, request *pb.PutRequest) (*pb.PutResponse, error) {
	response, err := s.Txn(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: request}}}})
	return response.Responses[0].GetResponsePut(), err
}

// Range reads only the first key from Spanner, so a list costs no more there than a get.
func (s *server) Range(ctx context.Context, request *pb.RangeRequest) (*pb.RangeResponse, error) {
	if err := s.read(ctx, request.Key); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	response := &pb.RangeResponse{Header: header(s.revision())}
	end := &mvccpb.KeyValue{Key: endOf(request.Key, request.RangeEnd)}
	s.objects.AscendRange(&mvccpb.KeyValue{Key: request.Key}, end, func(object *mvccpb.KeyValue) bool {
		response.Count++
		response.More = request.Limit > 0 && response.Count > request.Limit
		switch {
		case response.More || request.CountOnly:
		case request.KeysOnly:
			response.Kvs = append(response.Kvs, &mvccpb.KeyValue{Key: object.Key, ModRevision: object.ModRevision})
		default:
			response.Kvs = append(response.Kvs, object)
		}
		return true
	})
	return response, nil
}

func endOf(key, end []byte) []byte {
	if len(end) == 0 {
		return []byte(string(key) + "\x00")
	}
	return end
}

func (s *server) read(ctx context.Context, key []byte) error {
	_, err := s.spanner.Read(ctx, table.Read{Keys: []string{string(key)}}, func(table.Row) error { return nil })
	return err
}

// followOthers publishes other servers' writes after one read, as if it knew just when to ask.
func (s *server) followOthers(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-s.behind:
		}
		s.mu.Lock()
		last := s.events[len(s.events)-1].Kv
		s.mu.Unlock()
		if err := s.read(ctx, last.Key); err != nil {
			return err
		}
		s.mu.Lock()
		s.publish(last.ModRevision)
		s.mu.Unlock()
	}
}

func (*server) Compact(context.Context, *pb.CompactionRequest) (*pb.CompactionResponse, error) {
	return &pb.CompactionResponse{}, nil
}

func (*server) LeaseGrant(_ context.Context, request *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error) {
	return &pb.LeaseGrantResponse{ID: request.TTL, TTL: request.TTL}, nil
}

// Status gives a version whose watches report progress on request.
func (*server) Status(context.Context, *pb.StatusRequest) (*pb.StatusResponse, error) {
	return &pb.StatusResponse{Version: "3.6.0"}, nil
}
