package spannerstore

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/spannerstore/spannerstore/internal/etcdapi"
	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// EtcdConfig configures an EtcdEndpoint. The zero value gives every client every key.
type EtcdConfig struct {
	// Name and ClientURLs are what the member list shows.
	Name       string
	ClientURLs []string
	// Tenants confines each client to the keys under /NAME/, where NAME is the common
	// name of its certificate. The listener must have verified that certificate.
	Tenants bool
	// MaxRequestBytes is the largest request. The default is 2 MiB.
	MaxRequestBytes int
	// MaxRequests, MaxStreams and MaxWatches are the most that each tenant, or without
	// tenants all clients together, may have open. The defaults are 5,000, 5,000 and 20,000.
	MaxRequests, MaxStreams, MaxWatches int
	// DrainDelay is how long Drain goes on serving with /readyz failing, so that a load balancer notices.
	DrainDelay time.Duration
	// Export writes the keys under prefix, which may be empty, to a file in etcd's
	// snapshot format. If it is nil, snapshots are refused.
	Export func(ctx context.Context, prefix, path string) error
}

// EtcdEndpoint serves a backend's keys through the part of etcd's v3 protocol that
// Kubernetes and etcdctl use. It is what `spannerstore serve` runs.
type EtcdEndpoint struct{ server *etcdapi.Server }

// NewEtcdEndpoint returns an endpoint with no listener yet. Close or drain it before the backend.
func (b *Backend) NewEtcdEndpoint(config EtcdConfig) *EtcdEndpoint {
	backend := b.forEndpoint()
	backend.GuardImports = true
	if b.spanner != nil {
		backend.Size = b.spanner.Size
	}
	return &EtcdEndpoint{etcdapi.New(backend, etcdapi.Options(config))}
}

// Serve answers gRPC and HTTP on listener until Drain or Close, and then returns nil.
// For TLS, pass one from tls.NewListener whose NextProtos are "http/1.1" and then "h2".
func (e *EtcdEndpoint) Serve(listener net.Listener) error { return e.server.Serve(listener) }

// OperatorHandler serves the health checks and the metrics, which Serve withholds from tenants.
func (e *EtcdEndpoint) OperatorHandler() http.Handler { return e.server.OperatorHandler() }

// Drain waits for DrainDelay, sends clients elsewhere, and closes the endpoint
// once the requests in flight have finished or ctx has ended.
func (e *EtcdEndpoint) Drain(ctx context.Context) { e.server.Drain(ctx) }

// Close cancels the requests in flight, and returns once the endpoint's goroutines have ended.
func (e *EtcdEndpoint) Close() { e.server.Close() }

// ServeEtcd runs an endpoint on listener until stop is called, which must be before
// Close. It exists for the code in Kubernetes that can only create etcd stores, and
// never scans the table for its size. Package options sets it up.
//
// There is no authentication: give it a unix socket in a private directory.
func (b *Backend) ServeEtcd(listener net.Listener) (stop func()) {
	server, done := etcdapi.New(b.forEndpoint(), etcdapi.Options{}), make(chan struct{})
	go func() {
		defer close(done)
		if err := server.Serve(listener); err != nil {
			b.kv.Log().Error(err, "The in-process etcd endpoint stopped", "address", listener.Addr())
		}
	}()
	return func() {
		server.Close()
		<-done
	}
}

func (b *Backend) forEndpoint() etcdapi.Backend {
	return etcdapi.Backend{
		Store: b.kv, Servable: b.servableToEndpoint, ProgressInterval: b.config.ProgressInterval,
		Subscribe: func(keys table.Range, after revision.Revision, reader feed.Reader) etcdapi.Subscription {
			return &endpointCursor{cursor: b.newCursor(keys, after, reader)}
		},
		Await: func(rev revision.Revision) {
			if rev > b.kv.LastHeads().Revision {
				// The feed learns of revisions only from the shared read of the heads.
				b.kv.RefreshHeads()
			}
			b.feed.Await(rev)
		},
	}
}

// servableToEndpoint also fails while Spanner is silent. Another replica may hear it, and know of changes.
func (b *Backend) servableToEndpoint() error {
	if silence := b.kv.Now().Sub(b.kv.LastHeads().ReadAt); silence > stallLimit {
		return fmt.Errorf("%s has not answered for %s", b.config.Database, silence.Round(time.Second))
	}
	return b.servable()
}

// endpointCursor is a cursor as the endpoint takes it.
type endpointCursor struct {
	*cursor
	// held is what the last changes are charged at, until the client has taken them.
	held int64
}

func (c *endpointCursor) Next(ctx context.Context) ([]table.Change, revision.Revision, error) {
	c.hold(nil)
	next, err := c.next(ctx, nil)
	c.hold(next.changes)
	return next.changes, next.progress, err
}

func (c *endpointCursor) ReportProgressUpTo(goal revision.Revision) { c.reportProgressUpTo(goal) }

func (c *endpointCursor) Close() {
	c.hold(nil)
	c.close()
}

func (c *endpointCursor) hold(changes []table.Change) {
	bytes := int64(0)
	for i := range changes {
		bytes += changes[i].Size()
	}
	if bytes != c.held {
		c.broadcaster.charge(bytes - c.held)
		c.held = bytes
	}
}
