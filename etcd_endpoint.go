package spannerstore

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"path"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore/internal/cutover"
	"github.com/spannerstore/spannerstore/internal/etcdapi"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
)

// EtcdConfig configures an EtcdEndpoint. The zero value gives every client every key.
type EtcdConfig struct {
	// Name and ClientURLs are what the member list shows.
	Name       string
	ClientURLs []string
	// Tenants confines each client to the keys under /NAME/, where NAME is the common
	// name of its certificate, or to own keys if `spannerstore tenant add` gave it those.
	// The listener must have verified that certificate.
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

	// MemoryBytes is the budget of the whole process, the backend's history included. TenantMemoryBytes
	// is the most that one tenant's connections and calls may use. The defaults are 4 GiB and 192 MiB.
	// The budget leaves an eighth for garbage, so set Go's memory limit to match, as `spannerstore serve` does.
	MemoryBytes, TenantMemoryBytes int64
	// DefaultQuotaBytes and DefaultWritesPerSecond limit each tenant that has no quota of its own. Zero is no limit.
	DefaultQuotaBytes, DefaultWritesPerSecond int64
	// AdminNames are the common names that reach every tenant's keys, and etcd's Auth API. They need Tenants.
	AdminNames []string
}

// EtcdEndpoint serves a backend's keys through the part of etcd's v3 protocol that
// Kubernetes and etcdctl use. It is what `spannerstore serve` runs.
type EtcdEndpoint struct{ server *etcdapi.Server }

// NewEtcdEndpoint returns an endpoint with no listener yet. Close or drain it before the backend.
func (b *Backend) NewEtcdEndpoint(config EtcdConfig) *EtcdEndpoint {
	return &EtcdEndpoint{etcdapi.New(b.forEndpoint(), etcdapi.Options(config))}
}

// EtcdSource is a running etcd whose cluster is to move to the database.
type EtcdSource struct {
	// Endpoints are the URLs of its members.
	Endpoints []string
	// Security has the TLS files, as etcdctl's flags name them. For an address with no scheme and no TLS, set InsecureTransport.
	Security clientv3.SecureConfig
	// User is empty unless etcd needs a password.
	User, Password string
	// Prefix is the apiservers' --etcd-prefix. The default is /registry.
	Prefix string
}

// NewEtcdEndpointFrom is NewEtcdEndpoint for an endpoint that passes its clients' calls on to source, until
// `spannerstore cutover` has moved the cluster. After that it needs no source. It cannot have tenants. ctx bounds only the start.
func (b *Backend) NewEtcdEndpointFrom(ctx context.Context, source EtcdSource, config EtcdConfig) (*EtcdEndpoint, error) {
	if config.Tenants {
		return nil, errors.New("an endpoint with tenants cannot pass calls on to etcd, where it could not confine them")
	}
	source.Prefix = strings.TrimSuffix(path.Join("/", cmp.Or(source.Prefix, "/registry")), "/") + "/"
	moving, err := cutover.StartReplica(ctx, b.engine, etcdsource.Config(source), config.Name)
	if err != nil {
		return nil, err
	}
	backend := b.forEndpoint()
	backend.Moving = moving
	return &EtcdEndpoint{etcdapi.New(backend, etcdapi.Options(config))}, nil
}

// Serve answers gRPC and HTTP on listener until Drain or Close, and then returns nil.
// For TLS, pass one from tls.NewListener whose NextProtos are "http/1.1" and then "h2".
func (e *EtcdEndpoint) Serve(listener net.Listener) error { return e.server.Serve(listener) }

// OperatorHandler serves the health checks and the metrics, which Serve does not show to tenants.
func (e *EtcdEndpoint) OperatorHandler() http.Handler { return e.server.OperatorHandler() }

// HealthHandler serves only the health checks, and does not say why one fails. It is safe for anyone to reach.
func (e *EtcdEndpoint) HealthHandler() http.Handler { return e.server.HealthHandler() }

// Disconnect ends each open TLS connection for which check returns an error, such as that of a revoked certificate.
func (e *EtcdEndpoint) Disconnect(check func(tls.ConnectionState) error) { e.server.Disconnect(check) }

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
	backend := b.forEndpoint()
	backend.NoSize = true
	server, done := etcdapi.New(backend, etcdapi.Options{}), make(chan struct{})
	go func() {
		defer close(done)
		if err := server.Serve(listener); err != nil {
			b.engine.Log().Error(err, "The in-process etcd endpoint stopped", "address", listener.Addr())
		}
	}()
	return func() {
		server.Close()
		<-done
	}
}

func (b *Backend) forEndpoint() etcdapi.Backend {
	return etcdapi.Backend{
		Engine: b.engine, ProgressInterval: b.config.ProgressInterval, HistoryBytes: b.config.HistoryBytes,
		Broadcaster: b.broadcaster,
		// While Spanner does not answer this replica, another may know of changes.
		Servable: func() error { return cmp.Or(b.engine.Silent(), b.servable()) },
	}
}
