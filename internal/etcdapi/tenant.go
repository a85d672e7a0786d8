package etcdapi

import (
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
	// cluster is nil if the certificate's name cannot be a tenant's. It is replaced when the tenant gets or loses own keys.
	cluster     atomic.Pointer[engine.Cluster]
	administers bool
	metrics     *metrics.Tenant

	memory                                accounts
	requests, streams, watches, snapshots *semaphore.Weighted
	// users counts its connections and calls. The server's lock guards it.
	users int
}

// confined reports whether the tenant must learn nothing of others.
func (s *Server) confined(t *tenant) bool { return s.options.Tenants && !t.administers }

// tenantNameOf returns the name of a connection's tenant, or "" if it has none.
func (s *Server) tenantNameOf(c *connection) string {
	name := c.commonName()
	if s.options.Tenants && (slices.Contains(s.options.AdminNames, name) || engine.CheckTenantName(name) == nil) {
		return name
	}
	return ""
}

// enter returns a tenant for one of its connections or calls, which must leave it again.
func (s *Server) enter(name string) *tenant {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tenants[name] == nil {
		s.tenants[name] = s.newTenant(name)
	}
	s.tenants[name].users++
	return s.tenants[name]
}

// leave frees a tenant, with its accounts of memory and its metrics, once its last connection and call have ended.
func (s *Server) leave(t *tenant) {
	s.mu.Lock()
	defer s.mu.Unlock()
	t.users--
	if t.users == 0 {
		delete(s.tenants, t.name)
		t.metrics.Close()
	}
}

func (s *Server) newTenant(name string) *tenant {
	administers := name != "" && slices.Contains(s.options.AdminNames, name)
	t := &tenant{
		name: name, administers: administers, metrics: metrics.OpenTenant(s.engine.Database(), name),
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
