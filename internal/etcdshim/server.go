// Package etcdshim serves a sliver of etcd's v3 API from a kv.Store.
//
// A few parts of kube-apiserver build their store through upstream's closed
// factory, which speaks only to etcd: the NodePort allocator, the endpoint and
// peer leases, the health checks and componentstatuses. This package answers
// the requests that they make. Any other is refused as Unimplemented, never
// answered approximately.
package etcdshim

import (
	"context"
	"errors"
	"net"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

// version is what Status reports. One endpoint below 3.5.13 would make upstream
// turn off WatchList and consistent reads from the cache for the whole process.
const version = "3.5.13"

// Serve answers on listener until stop, which closes it and waits for the
// requests in flight to be cancelled.
func Serve(listener net.Listener, store *kv.Store) (stop func()) {
	grpcServer := grpc.NewServer(
		grpc.WaitForHandlers(true),
		// By default gRPC drops a client that pings as often as upstream's does.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
	)
	s := &server{store: store}
	pb.RegisterKVServer(grpcServer, s)
	pb.RegisterLeaseServer(grpcServer, s)
	pb.RegisterMaintenanceServer(grpcServer, s)

	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := grpcServer.Serve(listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			klog.ErrorS(err, "The in-process etcd endpoint stopped", "address", listener.Addr())
		}
	}()
	return func() {
		grpcServer.Stop()
		<-done
	}
}

type server struct {
	pb.UnimplementedKVServer
	pb.UnimplementedLeaseServer
	pb.UnimplementedMaintenanceServer

	store *kv.Store
}

// Status serves upstream's check for features.
func (s *server) Status(context.Context, *pb.StatusRequest) (*pb.StatusResponse, error) {
	return &pb.StatusResponse{Header: s.header(), Version: version}, nil
}

// LeaseGrant returns the TTL as the lease's ID, and stores nothing. A key then
// expires that long after its own write, which is never sooner than on etcd.
// Upstream neither renews nor revokes leases.
func (s *server) LeaseGrant(_ context.Context, request *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error) {
	if request.ID != 0 {
		return nil, unimplemented("a lease with a chosen ID")
	}
	ttl := max(request.TTL, 1)
	return &pb.LeaseGrantResponse{Header: s.header(), ID: ttl, TTL: ttl}, nil
}

// header carries the newest revision that this process has read.
func (s *server) header() *pb.ResponseHeader {
	header := &pb.ResponseHeader{}
	if state := s.store.LastHeads(); state != nil {
		header.Revision = int64(state.Revision)
	}
	return header
}

func unimplemented(what string) error {
	return status.Errorf(codes.Unimplemented, "spannerstore's etcd endpoint does not serve %s", what)
}

// toStatus gives a store's error the form in which etcd's client recognises it.
func toStatus(ctx context.Context, err error) error {
	var future *kv.FutureRevisionError
	switch {
	case ctx.Err() != nil:
		return status.FromContextError(ctx.Err()).Err()
	case errors.As(err, &future):
		return rpctypes.ErrGRPCFutureRev
	case errors.Is(err, table.ErrHistoryGone):
		return rpctypes.ErrGRPCCompacted
	case errors.Is(err, kv.ErrKeyTooLong), errors.Is(err, kv.ErrValueTooLarge):
		return rpctypes.ErrGRPCRequestTooLarge
	case errors.Is(err, kv.ErrOverloaded):
		return rpctypes.ErrGRPCRequestTooManyRequests
	default:
		// Spanner's own code could make the client send the request again.
		return status.Error(codes.Unknown, err.Error())
	}
}
