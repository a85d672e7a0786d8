package spannerstore

import (
	"cmp"
	"context"
	"sync"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

// leastWindowBytes keeps a small history from costing a round of calls for each commit replayed.
const leastWindowBytes = 64 << 10

// Backend is one process's connection to one database: the client, committer,
// poller and broadcaster that all its stores share. It is safe for concurrent use.
type Backend struct {
	config      Config
	spanner     *spannerdb.Client
	kv          *kv.Store
	feed        *feed.Feed
	broadcaster *broadcaster

	// running ends when Close begins. mu orders that against new goroutines.
	running    context.Context
	stop       context.CancelCauseFunc
	mu         sync.Mutex
	goroutines sync.WaitGroup
	closeOnce  sync.Once

	// prefixes are those of the stores created so far, guarded by mu.
	prefixes map[string]bool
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
	tuned := tuning.From(ctx)
	if tuned.Client != nil {
		return start(ctx, tuned.Client, config, tuned)
	}
	if config.CreateSchema {
		if err := spannerdb.EnsureSchema(ctx, name, config.ClientOptions...); err != nil {
			return nil, err
		}
	}
	client, err := spannerdb.Connect(ctx, name, config.ClientOptions...)
	if err != nil {
		return nil, err
	}
	if !name.Connection.Emulated() {
		tuned.KV.Transactions = kv.ProductionTransactions
	}
	ctx, cancel := context.WithTimeout(ctx, spannerdb.StartTimeout)
	defer cancel()
	backend, err := start(ctx, client, config, tuned)
	if err != nil {
		client.Close()
		return nil, spannerdb.Explain(name, err)
	}
	backend.spanner = client
	return backend, nil
}

// start runs a backend on any table.Client, with a completed config.
func start(ctx context.Context, client table.Client, config Config, tuned tuning.Tuning) (*Backend, error) {
	tuned.KV.Database = config.Database
	b := &Backend{config: config, kv: kv.New(client, tuned.KV), prefixes: map[string]bool{}}
	b.broadcaster = newBroadcaster(config.HistoryBytes, b.kv.Metrics())
	external := &maintain.ExternalWrites{}
	tuned.Feed.NoStandingQuery = config.Poller == PollerWindow
	tuned.Feed.WindowBytes = cmp.Or(tuned.Feed.WindowBytes, max(config.HistoryBytes/restingShare, leastWindowBytes))
	tuned.Feed.OnExternalWrite, tuned.Feed.OnWindowsHeld = external.Report, b.broadcaster.charge

	err := maintain.PrepareToWrite(ctx, b.kv)
	if err == nil {
		b.feed, err = feed.Start(ctx, b.kv, b.broadcaster, tuned.Feed)
	}
	if err != nil {
		b.kv.Close()
		return nil, err
	}
	b.running, b.stop = context.WithCancelCause(context.Background())
	b.goroutines.Go(func() { maintain.Run(b.running, b.kv, config.CompactionInterval, external) })
	if tuned.Opened != nil {
		tuned.Opened(b.kv)
	}
	return b, nil
}

// Close ends every watch, fails the writes in flight, and returns once all the
// backend's goroutines have ended. It may be called more than once.
func (b *Backend) Close() {
	b.closeOnce.Do(func() {
		b.mu.Lock()
		b.stop(kv.ErrClosed)
		b.mu.Unlock()
		b.goroutines.Wait()
		b.feed.Close()
		b.kv.Close()
		if b.spanner != nil {
			b.spanner.Close()
		}
	})
}

// Compact raises the compaction floor to a resource version, for every server on
// the database. Lists and watches from below it get 410. It deletes nothing.
func (b *Backend) Compact(ctx context.Context, resourceVersion int64) error {
	return maintain.Compact(ctx, b.kv, revision.Revision(resourceVersion))
}

// Size returns the bytes of all current keys and values. It reads every row, at low priority.
func (b *Backend) Size(ctx context.Context) (int64, error) {
	return b.spanner.Size(ctx, table.Prefix(""))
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
