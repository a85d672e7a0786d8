package etcdapi

import (
	"context"
	"regexp"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// maxRequestBytesInFlight is the memory that one tenant's requests may hold.
	maxRequestBytesInFlight = 256 << 20
	// maxGatheredBytes is what its ranges of several pages may hold together. It is also gRPC's largest message.
	maxGatheredBytes = 2 << 30

	// A confined tenant has at most three full transactions' writes, or committerShare
	// bytes, in the committer. The rest wait in its own line.
	committerShare = 8 << 20
	leastWeight    = committerShare / (3 * revision.Slots)
	// With so much outstanding, its further writes stay out of other tenants' transactions.
	bulkWrites = revision.Slots / 2
	bulkBytes  = 128 << 10
	// bulkLasts bridges the moments when a flood's writes have all been answered together.
	bulkLasts = time.Second
)

// tenantName has no slash, so that no tenant's prefix lies within another's.
var tenantName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$`)

// tenant is the clients that share a prefix and a set of limits. A server
// without tenants has one, with no name and no prefix.
type tenant struct {
	name, prefix string
	store        *kv.Store
	metrics      *metrics.Tenant
	guardImports bool

	requests, requestBytes, gatheredBytes, streams, watches, snapshots *semaphore.Weighted

	committing                          *semaphore.Weighted
	outstandingWrites, outstandingBytes atomic.Int64
	bulkUntil                           atomic.Pointer[time.Time]

	caches cacheWatches
	size   sizeCache
}

func (t *tenant) confined() bool { return t.prefix != "" }

// identify returns the tenant that the caller's verified certificate names.
func (s *Server) identify(ctx context.Context) (*tenant, error) {
	name := ""
	if s.options.Tenants {
		name = commonName(ctx)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if known := s.tenants[name]; known != nil {
		return known, nil
	}
	prefix := ""
	if s.options.Tenants {
		if !tenantName.MatchString(name) {
			return nil, rpctypes.ErrGRPCPermissionDenied
		}
		prefix = "/" + name + "/"
	}
	s.tenants[name] = &tenant{
		name: name, prefix: prefix, store: s.store, metrics: metrics.ForTenant(s.store.Database(), name),
		guardImports:  s.backend.GuardImports,
		requests:      semaphore.NewWeighted(int64(s.options.MaxRequests)),
		requestBytes:  semaphore.NewWeighted(maxRequestBytesInFlight),
		gatheredBytes: semaphore.NewWeighted(maxGatheredBytes),
		streams:       semaphore.NewWeighted(int64(s.options.MaxStreams)),
		watches:       semaphore.NewWeighted(int64(s.options.MaxWatches)),
		snapshots:     semaphore.NewWeighted(1),
		committing:    semaphore.NewWeighted(committerShare),
	}
	return s.tenants[name], nil
}

func commonName(ctx context.Context) string {
	if caller, ok := peer.FromContext(ctx); ok {
		if secured, ok := caller.AuthInfo.(credentials.TLSInfo); ok && len(secured.State.VerifiedChains) > 0 {
			return secured.State.VerifiedChains[0][0].Subject.CommonName
		}
	}
	return ""
}

// write is Store.Write within the tenant's share of the committer.
func (t *tenant) write(ctx context.Context, w kv.Write) (kv.Result, error) {
	if !t.confined() {
		return t.store.Write(ctx, w)
	}
	size := int64(len(w.Key) + len(w.Value) + w.Replaces)
	writes, bytesBefore := t.outstandingWrites.Add(1), t.outstandingBytes.Add(size)-size
	defer t.outstandingWrites.Add(-1)
	defer t.outstandingBytes.Add(-size)
	if writes > bulkWrites || bytesBefore > bulkBytes {
		t.bulkUntil.Store(new(time.Now().Add(bulkLasts)))
	}
	until := t.bulkUntil.Load()
	w.Bulk = w.Bulk || until != nil && time.Now().Before(*until)

	weight := min(max(size, leastWeight), committerShare)
	if err := t.committing.Acquire(ctx, weight); err != nil {
		return kv.Result{}, err
	}
	defer t.committing.Release(weight)
	return t.store.Write(ctx, w)
}
