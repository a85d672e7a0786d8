package spannerstore

import (
	"cmp"
	"context"
	"sync"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

// leastWindowBytes keeps a small history from costing a round of calls for each commit replayed.
const leastWindowBytes = 64 << 10

// Backend is one process's connection to one database: the client, committer,
// poller and broadcaster that all its stores share. It is safe for concurrent use.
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

	// clusters has that of each store created so far, by prefix. mu guards it.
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
	b.broadcaster = newBroadcaster(b.config.HistoryBytes, b.engine.Metrics())
	options := tuning.From(ctx).Feed
	options.NoStandingQuery = b.config.Poller == PollerWindow
	options.WindowBytes = cmp.Or(options.WindowBytes, max(b.config.HistoryBytes/restingShare, leastWindowBytes))
	options.OnWindowsHeld = b.broadcaster.charge
	ctx, cancel := context.WithTimeout(ctx, spannerdb.StartTimeout)
	defer cancel()
	return b.engine.Serve(ctx, b.broadcaster, options, b.config.CompactionInterval)
}

// Close ends every watch, fails the writes in flight, and returns once all the
// backend's goroutines have ended. It may be called more than once.
func (b *Backend) Close() {
	b.closeOnce.Do(func() {
		b.mu.Lock()
		b.stop(kv.ErrClosed)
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
	return b.engine.Cluster("").Size(ctx)
}

// spawn runs work, which must end with b.running, unless the backend is closed.
func (b *Backend) spawn(work func()) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.running.Err() != nil {
		return kv.ErrClosed
	}
	b.goroutines.Go(work)
	return nil
}
