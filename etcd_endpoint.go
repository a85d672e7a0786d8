package spannerstore

import (
	"net"

	"github.com/spannerstore/spannerstore/internal/etcdshim"
)

// ServeEtcd serves the backend's keys on listener through a small part of
// etcd's v3 API, until stop is called, which must be before Close. It exists for
// the code in Kubernetes that can only create etcd stores, and supports their
// reads, conditional writes and TTLs, but no watches. Package options sets it up.
//
// There is no authentication: give it a unix socket in a private directory.
func (b *Backend) ServeEtcd(listener net.Listener) (stop func()) {
	return etcdshim.Serve(listener, b.kv)
}
