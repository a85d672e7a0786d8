package etcdapi

import (
	"context"
	"math/rand/v2"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// maxLeaseSeconds is the store's longest TTL, a hundred years.
const maxLeaseSeconds = 100 * 365 * 24 * 60 * 60

// A lease that a replica gets from etcd has an ID that tells its TTL too, since apiservers
// go on using it after a cutover. The ID is a mark, 16 random bits, and the TTL in 32 bits.
const (
	passedLeaseMark  = 0x5350 << 48
	passedLeaseMarks = 0x7fff << 48
	passedLeaseTTL   = 1<<32 - 1
)

func newPassedLease(seconds int64) int64 { return passedLeaseMark | rand.Int64N(1<<16)<<32 | seconds }

// leaseSeconds returns the TTL of a lease that isOwnLease.
func leaseSeconds(id int64) int64 {
	if id > 0 && id&passedLeaseMarks == passedLeaseMark {
		return id & passedLeaseTTL
	}
	return id
}

// isOwnLease reports whether an ID is zero, or could have been chosen by a replica.
func isOwnLease(id int64) bool { return id >= 0 && leaseSeconds(id) <= maxLeaseSeconds }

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
