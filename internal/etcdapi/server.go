// Package etcdapi serves etcd's v3 protocol from an engine and a broadcaster.
//
// It is etcd for Kubernetes and for etcdctl, not for every client. What cannot be
// served exactly is refused as Unimplemented, by name. docs/endpoint.md lists each
// difference. A server keeps nothing that another needs, so replicas do not talk.
//
// A connection comes in through listener.go, and connection.go charges it to its certificate's tenant. calls.go admits
// a call, and receive.go and send.go charge its messages to the pools of memory.go. keys.go turns its keys into
// stored ones, which the tenant's cluster confines. An event goes from the broadcaster through watch.go.
// While a cluster moves from etcd, passing.go stands before all that, and chooses the store for each call.
package etcdapi

import (
	"cmp"
	"context"
	"errors"
	"hash/fnv"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"

	"github.com/spannerstore/spannerstore/internal/cutover"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

// The defaults of the limits in Options.
const (
	DefaultMaxRequestBytes = table.MaxValueBytes
	DefaultMaxRequests     = 5000
	DefaultMaxStreams      = 5000
	DefaultMaxWatches      = 20_000
)

// maxHeaderBytes is within callBytes.
const maxHeaderBytes = 8 << 10

// Options are spannerstore.EtcdConfig, which documents them.
type Options struct {
	Name            string
	ClientURLs      []string
	Tenants         bool
	MaxRequestBytes int
	MaxRequests     int
	MaxStreams      int
	MaxWatches      int
	DrainDelay      time.Duration
	Export          func(ctx context.Context, prefix, path string) error

	MemoryBytes, TenantMemoryBytes            int64
	DefaultQuotaBytes, DefaultWritesPerSecond int64
	AdminNames                                []string
}

// Backend is what a server needs of the process's backend.
type Backend struct {
	Engine      *engine.Engine
	Broadcaster Broadcaster
	// Servable returns why watches cannot be served now, without asking Spanner.
	Servable func() error
	// NoSize keeps Status from reading every row.
	NoSize           bool
	ProgressInterval time.Duration
	// HistoryBytes is the most memory that the broadcaster uses.
	HistoryBytes int64
	// Moving, unless it is nil, has the etcd to which calls are passed on until its cutover. The server closes it.
	Moving *cutover.Replica
}

// Broadcaster passes the feed's changes to watches. A directory is a resource's stored key prefix, with its last slash.
type Broadcaster interface {
	// Subscribe follows a watch's changes. A watch cache also gets progress at regular intervals.
	Subscribe(watch engine.Watch, forCache bool, client net.Conn) Subscription
	// HurryCaches makes the watch caches of a directory hear of the current revision at once.
	HurryCaches(directory string, current revision.Revision)
	// HasCache reports whether a client has a watch cache of a directory.
	HasCache(directory string, client net.Conn) bool
}

// Subscription is one watch's place in the broadcaster.
type Subscription interface {
	// Next waits for changes, which are valid until the next call, or for a report
	// of progress: a revision up to which, after these changes, nothing more will come.
	Next(ctx context.Context) (changes []table.Change, progress revision.Revision, err error)
	// PutBack frees the last changes from first on, and makes Next return them again.
	PutBack(first revision.Revision)
	// RequestProgress asks for reports until one has reached goal. Any goroutine may call it, until Close.
	RequestProgress(goal revision.Revision)
	Close()
}

// Server answers gRPC and HTTP on the same listeners.
type Server struct {
	backend             Backend
	engine              *engine.Engine
	options             Options
	clusterID, memberID uint64

	grpc *grpc.Server
	http *http.Server
	// leaving is set as Drain begins, and draining ends after its delay or as Close begins.
	leaving       atomic.Bool
	draining      context.Context
	startDraining context.CancelFunc
	goroutines    sync.WaitGroup

	pools    pools
	refusals *refusalLog

	mu          sync.Mutex
	tenants     map[string]*tenant
	connections map[*connection]struct{}
}

type etcdServices interface {
	pb.KVServer
	pb.WatchServer
	pb.LeaseServer
	pb.ClusterServer
	pb.MaintenanceServer
}

// service has the methods of etcd's services. gRPC refuses the rest by name.
type service struct {
	pb.UnimplementedKVServer
	pb.UnimplementedWatchServer
	pb.UnimplementedLeaseServer
	pb.UnimplementedClusterServer
	pb.UnimplementedMaintenanceServer
	*Server
}

// New returns a server with no listener yet. The caller must close it before the backend.
func New(backend Backend, options Options) *Server {
	options.Name = cmp.Or(options.Name, "default")
	options.MaxRequestBytes = cmp.Or(options.MaxRequestBytes, DefaultMaxRequestBytes)
	options.MaxRequests = cmp.Or(options.MaxRequests, DefaultMaxRequests)
	options.MaxStreams = cmp.Or(options.MaxStreams, DefaultMaxStreams)
	options.MaxWatches = cmp.Or(options.MaxWatches, DefaultMaxWatches)
	if servable := backend.Servable; backend.Moving != nil {
		backend.Servable = func() error { return cmp.Or(servable(), backend.Moving.Problem()) }
	}
	s := &Server{
		backend: backend, engine: backend.Engine, options: options, tenants: map[string]*tenant{},
		clusterID: idOf(backend.Engine.Database()), memberID: idOf(options.Name),
		pools: newPools(options, backend.HistoryBytes), refusals: newRefusalLog(backend.Engine.Log().Logger), connections: map[*connection]struct{}{},
	}
	if options.Tenants {
		s.engine.MeterTenants(usage.Quota{Bytes: options.DefaultQuotaBytes, WritesPerSecond: options.DefaultWritesPerSecond})
	}
	s.draining, s.startDraining = context.WithCancel(context.Background())

	sharer := newPortSharer(s)
	s.http = &http.Server{Handler: s.handler(!options.Tenants), ReadHeaderTimeout: handshakeTimeout, IdleTimeout: time.Minute, MaxHeaderBytes: maxHeaderBytes}
	s.goroutines.Go(func() { _ = s.http.Serve(sharer) }) // It fails only by being closed.
	s.grpc = grpc.NewServer(
		grpc.Creds(sharer),
		grpc.ConnectionTimeout(handshakeTimeout),
		grpc.WaitForHandlers(true),
		grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.ForceServerCodecV2(codec{}),
		// A stream's window must not grow, or a client could send what has not been charged.
		// The connection's window is only large enough never to be the limit.
		grpc.StaticStreamWindowSize(windowBytes),
		grpc.StaticConnWindowSize(16<<20),
		// An apiserver has a connection for each resource, and most are idle.
		grpc.ReadBufferSize(0),
		// By default gRPC drops a client that pings as often as upstream's does.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		// A client that has vanished must not keep its share of the limits for hours.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute, Timeout: 20 * time.Second}),
	)
	var services etcdServices = &service{Server: s}
	if backend.Moving != nil {
		services = newPassing(&service{Server: s}, backend.Moving)
	}
	for _, served := range []*grpc.ServiceDesc{&pb.KV_ServiceDesc, &pb.Watch_ServiceDesc, &pb.Lease_ServiceDesc, &pb.Cluster_ServiceDesc, &pb.Maintenance_ServiceDesc} {
		s.register(served, services)
	}
	s.register(&healthpb.Health_ServiceDesc, &health{server: s})
	if options.Tenants && len(options.AdminNames) > 0 {
		s.register(&pb.Auth_ServiceDesc, &auth{Server: s})
	}
	return s
}

// Serve answers on listener until Drain or Close, which close it. It then returns nil.
func (s *Server) Serve(listener net.Listener) error {
	if err := checkGRPC(); err != nil {
		return errors.Join(err, listener.Close())
	}
	if err := s.grpc.Serve(handshakeListener{listener, s}); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// Drain fails the health checks, and after DrainDelay sends clients elsewhere. It
// lets the requests in flight finish or ctx end, and closes the server.
func (s *Server) Drain(ctx context.Context) {
	s.leaving.Store(true)
	pause.For(ctx, s.options.DrainDelay)
	s.startDraining()
	var drained sync.WaitGroup
	drained.Go(s.grpc.GracefulStop)
	drained.Go(func() { _ = s.http.Shutdown(ctx) }) // Close ends what is left.
	defer context.AfterFunc(ctx, s.grpc.Stop)()
	drained.Wait()
	s.Close()
}

// Close cancels the requests in flight, and returns once the server's goroutines have ended.
func (s *Server) Close() {
	s.startDraining()
	s.grpc.Stop()
	_ = s.http.Close() // Its listener closes without error.
	s.goroutines.Wait()
	if s.backend.Moving != nil {
		s.backend.Moving.Close()
	}
}

func (s *Server) header(rev revision.Revision) *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: s.clusterID, MemberId: s.memberID, Revision: int64(rev), RaftTerm: 1}
}

// lastHeader carries the newest revision that this process has read.
func (s *Server) lastHeader() *pb.ResponseHeader { return s.header(s.engine.LastRevisions().Revision) }

func idOf(name string) uint64 {
	hash := fnv.New64a()
	hash.Write([]byte(name))
	return hash.Sum64()
}
