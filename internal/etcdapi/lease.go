package etcdapi

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// maxLeaseSeconds is the store's longest TTL, a hundred years.
const maxLeaseSeconds = 100 * 365 * 24 * 60 * 60

// LeaseGrant returns the TTL as the lease's ID, and stores nothing, so every replica
// knows every lease. A key expires that long after its own write, which is never
// sooner than on etcd. Kubernetes neither renews nor revokes leases.
func (s *service) LeaseGrant(_ context.Context, request *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error) {
	switch {
	case request.ID != 0:
		return nil, unimplemented("a lease with a chosen ID")
	case request.TTL > maxLeaseSeconds:
		return nil, refusal{rpctypes.ErrGRPCLeaseTTLTooLarge}
	}
	ttl := max(request.TTL, 1)
	return &pb.LeaseGrantResponse{Header: s.lastHeader(), ID: ttl, TTL: ttl}, nil
}

// LeaseKeepAlive waits for a request before it refuses. If the stream ends before
// etcd's client has sent one, that client reports EOF in place of the refusal.
func (s *service) LeaseKeepAlive(call pb.Lease_LeaseKeepAliveServer) error {
	asked := make(chan struct{})
	s.goroutines.Go(func() {
		defer close(asked)
		_, _ = call.Recv() // The answer is the same, whatever comes.
	})
	select {
	case <-asked:
	case <-s.draining.Done():
	}
	return unimplemented("LeaseKeepAlive, which renews a lease")
}
