package etcdapi

import (
	"crypto/tls"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/metrics"
)

// tenant is the clients that share a certificate's name, and so their keys and limits.
// A server without tenants has one, with no name.
type tenant struct {
	name string
	// cluster is nil for strangers, whose name cannot be a tenant's. It is replaced when the tenant gets or loses own keys.
	cluster     atomic.Pointer[engine.Cluster]
	administers bool
	metrics     *metrics.Tenant

	memory                                accounts
	requests, streams, watches, snapshots *semaphore.Weighted
	caches                                cacheWatches
}

// confined reports whether the tenant must learn nothing of others.
func (s *Server) confined(t *tenant) bool { return s.options.Tenants && !t.administers }

// identify returns the tenant that a verified certificate names. state is nil without TLS.
func (s *Server) identify(state *tls.ConnectionState) *tenant {
	name := ""
	if s.options.Tenants {
		name = commonName(state)
	}
	administers := name != "" && slices.Contains(s.options.AdminNames, name)
	if !administers && engine.CheckTenantName(name) != nil {
		name = ""
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tenants[name] == nil {
		s.tenants[name] = s.newTenant(name, administers)
	}
	return s.tenants[name]
}

func (s *Server) newTenant(name string, administers bool) *tenant {
	t := &tenant{
		name: name, administers: administers, metrics: metrics.ForTenant(s.engine.Database(), name),
		requests:  semaphore.NewWeighted(int64(s.options.MaxRequests)),
		streams:   semaphore.NewWeighted(int64(s.options.MaxStreams)),
		watches:   semaphore.NewWeighted(int64(s.options.MaxWatches)),
		snapshots: semaphore.NewWeighted(1),
	}
	t.memory = s.pools.newAccounts(t.metrics.MemoryBytes.Add)
	switch {
	case administers:
		t.cluster.Store(s.engine.Administrator())
	case name != "":
		t.cluster.Store(s.engine.Tenant(name))
	case !s.options.Tenants:
		t.cluster.Store(s.engine.Cluster(""))
	}
	return t
}

func commonName(state *tls.ConnectionState) string {
	if state == nil || len(state.VerifiedChains) == 0 {
		return ""
	}
	return state.VerifiedChains[0][0].Subject.CommonName
}
