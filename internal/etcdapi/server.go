// Package etcdapi serves etcd's v3 protocol from a kv.Store and a broadcaster.
//
// It is etcd for Kubernetes and for etcdctl, not for every client. What cannot be
// served exactly is refused as Unimplemented, by name. docs/endpoint.md lists each
// difference. A server keeps nothing that another needs, so replicas do not talk.
//
// A call passes through calls.go, which finds its tenant and applies the limits,
// and then keys.go, which is the only way from a client's key to a stored one.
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
	"google.golang.org/grpc/keepalive"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// The defaults of the limits in Options.
const (
	DefaultMaxRequestBytes = table.MaxValueBytes
	DefaultMaxRequests     = 5000
	DefaultMaxStreams      = 5000
	DefaultMaxWatches      = 20_000
)

const (
	// grpcSlack lets a request that is a little too large arrive, and get etcd's error instead of gRPC's.
	grpcSlack        = 512 << 10
	handshakeTimeout = 20 * time.Second
)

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
}

// Backend is what a server needs of the process's backend.
type Backend struct {
	Store *kv.Store
	// Subscribe follows the changes to keys above a revision.
	Subscribe func(keys table.Range, after revision.Revision, reader feed.Reader) Subscription
	// Await says that a consistent read waits for watches to reach a revision.
	Await func(revision.Revision)
	// Servable returns why watches cannot be served now, without asking Spanner.
	Servable func() error
	// Size reads every row of keys. If it is nil, Status reports no size.
	Size func(ctx context.Context, keys table.Range) (int64, error)
	// GuardImports refuses the keys of an unfinished import, for clients that cannot know of it.
	GuardImports     bool
	ProgressInterval time.Duration
}

// Subscription is one watch's place in the broadcaster.
type Subscription interface {
	// Next waits for changes, which are valid until the next call, or for a report
	// of progress: a revision up to which, after these changes, nothing more will come.
	Next(ctx context.Context) (changes []table.Change, progress revision.Revision, err error)
	// ReportProgressUpTo asks for reports until one has reached goal. Any goroutine may call it.
	ReportProgressUpTo(goal revision.Revision)
	Close()
}

// Server answers gRPC and HTTP on the same listeners.
type Server struct {
	backend             Backend
	store               *kv.Store
	options             Options
	clusterID, memberID uint64

	grpc *grpc.Server
	http *http.Server
	// leaving is set as Drain begins, and draining ends after its delay or as Close begins.
	leaving       atomic.Bool
	draining      context.Context
	startDraining context.CancelFunc
	goroutines    sync.WaitGroup

	mu      sync.Mutex
	tenants map[string]*tenant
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
	s := &Server{
		backend: backend, store: backend.Store, options: options, tenants: map[string]*tenant{},
		clusterID: idOf(backend.Store.Database()), memberID: idOf(options.Name),
	}
	s.draining, s.startDraining = context.WithCancel(context.Background())

	sorter := newSorter(s.draining)
	s.http = &http.Server{Handler: s.handler(!options.Tenants), ReadHeaderTimeout: handshakeTimeout, IdleTimeout: time.Minute}
	s.goroutines.Go(func() { _ = s.http.Serve(sorter) }) // It fails only by being closed.
	s.grpc = grpc.NewServer(
		grpc.Creds(sorter),
		grpc.ConnectionTimeout(handshakeTimeout),
		grpc.WaitForHandlers(true),
		grpc.MaxRecvMsgSize(options.MaxRequestBytes+grpcSlack),
		// An apiserver has a connection for each resource, and most are idle.
		grpc.ReadBufferSize(0),
		// By default gRPC drops a client that pings as often as upstream's does.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		// A client that has vanished must not keep its share of the limits for hours.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute, Timeout: 20 * time.Second}),
		grpc.UnaryInterceptor(s.admitRequest),
		grpc.StreamInterceptor(s.admitStream),
	)
	services := &service{Server: s}
	pb.RegisterKVServer(s.grpc, services)
	pb.RegisterWatchServer(s.grpc, services)
	pb.RegisterLeaseServer(s.grpc, services)
	pb.RegisterClusterServer(s.grpc, services)
	pb.RegisterMaintenanceServer(s.grpc, services)
	return s
}

// Serve answers on listener until Drain or Close, which close it. It then returns nil.
func (s *Server) Serve(listener net.Listener) error {
	if err := s.grpc.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// Drain fails the health checks, and after DrainDelay sends clients elsewhere. It
// lets the requests in flight finish or ctx end, and closes the server.
func (s *Server) Drain(ctx context.Context) {
	s.leaving.Store(true)
	select {
	case <-ctx.Done():
	case <-time.After(s.options.DrainDelay):
	}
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
}

func (s *Server) header(rev revision.Revision) *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: s.clusterID, MemberId: s.memberID, Revision: int64(rev), RaftTerm: 1}
}

// lastHeader carries the newest revision that this process has read.
func (s *Server) lastHeader() *pb.ResponseHeader { return s.header(s.store.LastHeads().Revision) }

func idOf(name string) uint64 {
	hash := fnv.New64a()
	hash.Write([]byte(name))
	return hash.Sum64()
}
