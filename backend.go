package spannerstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/storage"
	etcdmetrics "k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/feature"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
)

// leastWindowBytes keeps a small history from costing a round of calls for each commit replayed.
const leastWindowBytes = 64 << 10

// Backend is one process's connection to one database: the client, committer,
// feed and broadcaster that all its stores share. It is safe for concurrent use.
type Backend struct {
	config      Config
	engine      *engine.Engine
	broadcaster *broadcaster

	// running ends when Close begins. mu orders that against new goroutines.
	running    context.Context
	stop       context.CancelCauseFunc
	mu         sync.Mutex
	goroutines sync.WaitGroup
	closeOnce  sync.Once

	// clusters has the cluster of each store created so far, by prefix. mu guards it.
	clusters map[string]*engine.Cluster
}

// Open connects to a database, checks its schema, and starts watching it. ctx
// bounds only the start. An error names its cause and the fix.
//
// The first call also tells k8s.io/apiserver, for the whole process, that storage
// answers progress requests. Call it before the server starts.
func Open(ctx context.Context, config Config) (*Backend, error) {
	name, err := spannerdb.ParseName(config.Database)
	if err != nil {
		return nil, err
	}
	config.Database, name.Connection = name.String(), spannerdb.Connection(config.Connection)
	if err := config.complete(); err != nil {
		return nil, err
	}
	announceProgressSupport()
	if config.CreateSchema {
		if err := spannerdb.EnsureSchema(ctx, name, config.ClientOptions...); err != nil {
			return nil, err
		}
	}
	b := &Backend{config: config, clusters: map[string]*engine.Cluster{}}
	if b.engine, err = engine.Open(ctx, name, config.ClientOptions...); err != nil {
		return nil, err
	}
	if err := b.start(ctx); err != nil {
		b.engine.Close()
		return nil, spannerdb.Explain(name, err)
	}
	b.running, b.stop = context.WithCancelCause(context.Background())
	return b, nil
}

func (b *Backend) start(ctx context.Context) error {
	b.broadcaster = newBroadcaster(b.config, metrics.For(b.config.Database), b.engine.Await)
	ctx, cancel := context.WithTimeout(ctx, spannerdb.StartTimeout)
	defer cancel()
	return b.engine.Serve(ctx, b.broadcaster, engine.ServeOptions{
		NoStandingQuery:    b.config.Poller == PollerWindow,
		WindowBytes:        max(b.config.HistoryBytes/restingShare, leastWindowBytes),
		OnWindowBytes:      b.broadcaster.charge,
		CompactionInterval: b.config.CompactionInterval,
	})
}

// Close ends every watch, fails the writes in flight, and returns once all the
// backend's goroutines have ended. It may be called more than once.
func (b *Backend) Close() {
	b.closeOnce.Do(func() {
		b.mu.Lock()
		b.stop(ErrClosed)
		b.mu.Unlock()
		b.goroutines.Wait()
		b.engine.Close()
	})
}

// Compact raises the compaction floor to a resource version, for every server on
// the database. Lists and watches from below it get 410. It deletes nothing.
func (b *Backend) Compact(ctx context.Context, resourceVersion int64) error {
	return b.engine.Compact(ctx, revision.Revision(resourceVersion))
}

// Size returns the bytes of all current keys and values. It reads every row, at low priority.
func (b *Backend) Size(ctx context.Context) (int64, error) {
	all, err := b.engine.Inspect(ctx, "")
	if err != nil {
		return 0, err
	}
	return all.Size(ctx, table.Prefix(""))
}

// spawn runs work, which must end with b.running, unless the backend is closed.
func (b *Backend) spawn(work func()) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.running.Err() != nil {
		return ErrClosed
	}
	b.goroutines.Go(work)
	return nil
}

// Create returns the store of one resource. It has the signature of factory.Create
// in Kubernetes 1.37, whose further argument in 1.38 is Hooks.ReverseKey. It uses the config's Prefix, Codec, Transformer and
// GroupResource. The DestroyFunc ends the store's watches, and leaves the backend open.
func (b *Backend) Create(config storagebackend.ConfigForResource, newFunc, newListFunc func() runtime.Object,
	resourcePrefix string) (storage.Interface, factory.DestroyFunc, error) {
	return b.CreateWithHooks(config, newFunc, newListFunc, resourcePrefix, Hooks{})
}

// CreateWithHooks is Create with hooks on the store's lists and watches.
func (b *Backend) CreateWithHooks(config storagebackend.ConfigForResource, newFunc, _ func() runtime.Object,
	resourcePrefix string, hooks Hooks) (storage.Interface, factory.DestroyFunc, error) {
	if !strings.HasPrefix(resourcePrefix, "/") || resourcePrefix == "/" {
		return nil, nil, fmt.Errorf("resource prefix %q must start with a slash and name a resource", resourcePrefix)
	}
	if config.Codec == nil {
		return nil, nil, fmt.Errorf("the storage config of %s has no codec", resourcePrefix)
	}
	s := &store{
		backend:  b,
		codec:    newCodec(config, resourcePrefix),
		resource: config.GroupResource,
		newFunc:  newFunc,
		hooks:    hooks,
	}
	s.directory = s.codec.pathPrefix + strings.TrimSuffix(resourcePrefix, "/") + "/"
	var err error
	if s.cluster, err = b.cluster(s.codec.pathPrefix + "/"); err != nil {
		return nil, nil, fmt.Errorf("%s: %w", b.config.Database, err)
	}
	etcdmetrics.Register()

	var destroy context.CancelFunc
	s.alive, destroy = context.WithCancel(b.running)
	return s, factory.DestroyFunc(destroy), nil
}

// cluster keeps a server from starting on a prefix that is closed, or that overlaps another
// cluster. Other failures are left to the stores' own calls, which look at the record again.
func (b *Backend) cluster(prefix string) (*engine.Cluster, error) {
	b.mu.Lock()
	cluster := b.clusters[prefix]
	b.mu.Unlock()
	if cluster != nil {
		return cluster, nil
	}
	cluster = b.engine.Cluster(prefix)
	if err := cluster.Enter(b.running); errors.As(err, new(*engine.ClosedError)) || errors.Is(err, engine.ErrOverlap) {
		return nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.clusters[prefix] = cluster
	return cluster, nil
}

// Ping returns nil if Spanner answers a strong read.
func (b *Backend) Ping(ctx context.Context) error {
	if _, err := b.engine.ReadRevisions(ctx); err != nil {
		return fmt.Errorf("reading from %s: %w", b.config.Database, err)
	}
	return nil
}

// Ready returns nil if Spanner answers, watches are not stalled, and no store's
// cluster is dropped or has an unfinished import.
func (b *Backend) Ready(ctx context.Context) error {
	b.mu.Lock()
	clusters := slices.Collect(maps.Values(b.clusters))
	b.mu.Unlock()
	if err := b.engine.Closed(ctx, clusters...); err != nil {
		return fmt.Errorf("reading from %s: %w", b.config.Database, err)
	}
	return b.servable()
}

// servable returns why watches cannot be served, without asking Spanner.
func (b *Backend) servable() error { return cmp.Or(context.Cause(b.running), b.engine.Stalled()) }

// announceProgressSupport is needed because upstream learns of the feature only
// from an etcd server. Without it WatchList fails, and consistent lists bypass the cache.
//
// It answers as one more etcd would, and does not force the result, which applies to
// the whole process: a real etcd that is too old must still turn the feature off.
func announceProgressSupport() {
	checker := feature.DefaultFeatureSupportChecker
	checker.CheckClient(context.Background(), etcdOfVersion("3.5.13"), storage.RequestWatchProgress)
	// Upstream checks in the background. The wait runs out only if it has already met such an etcd.
	_ = wait.PollUntilContextTimeout(context.Background(), time.Millisecond, time.Second, true, func(context.Context) (bool, error) {
		return checker.Supports(storage.RequestWatchProgress), nil
	})
}

// etcdOfVersion is as much of an etcd client as upstream's check of features uses.
type etcdOfVersion string

func (v etcdOfVersion) Endpoints() []string { return []string{"spannerstore/" + string(v)} }

func (v etcdOfVersion) Status(context.Context, string) (*clientv3.StatusResponse, error) {
	return &clientv3.StatusResponse{Version: string(v)}, nil
}
