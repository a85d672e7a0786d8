// Package engine opens a database and hands out its clusters. It holds every rule
// about which keys and revisions may be read or written, so that the library, the
// etcd endpoint and the command need none of their own.
//
// A cluster is a key prefix with a Record. There are three ways to hold one:
//
//   - A Cluster is a client's. It reaches no key outside its prefix, no revision
//     below its floor, and nothing while its record is closed.
//   - An Inspection is an operator's. It reads any state, and the past.
//   - A Work is that of an import, a drop or its undoing. It writes until another takes over.
//
// Every change to a record is an event, and one function in life.go says what follows it.
//
// No cached record decides who may do what. A read fetches the records that bear on it in the same
// call as its key or the heads, and a write fetches them in its transaction. So a
// change to a record binds every process at once, a frozen one too.
package engine

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"google.golang.org/api/option"

	"github.com/spannerstore/spannerstore/internal/dblog"
	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

// Engine is one process's hold on one database. It is safe for concurrent use.
type Engine struct {
	store *kv.Store
	// disconnect closes the client, if the engine made it.
	disconnect func()

	meter *meter
	// feed is nil until Follow or Serve, and serving until Serve.
	feed       *feed.Feed
	serving    context.Context
	stopChores context.CancelFunc
	chores     sync.WaitGroup
	// stray is the last key that was written under no record, or nil.
	stray atomic.Pointer[string]
}

// Open connects to a database whose schema this code can serve. It writes nothing.
func Open(ctx context.Context, name spannerdb.Name, options ...option.ClientOption) (*Engine, error) {
	if client := tuning.From(ctx).Client; client != nil {
		return New(ctx, client, name), nil
	}
	client, err := spannerdb.Connect(ctx, name, options...)
	if err != nil {
		return nil, err
	}
	e := New(ctx, client, name)
	e.disconnect = client.Close
	return e, nil
}

// New returns an engine on a client that the caller keeps.
func New(ctx context.Context, client table.Client, name spannerdb.Name) *Engine {
	transactions := kv.ProductionTransactions
	if name.Connection.Emulated() {
		transactions = 1
	}
	tuned, meter := tuning.From(ctx), newMeter()
	store := kv.New(client, kv.Options{
		Database: name.String(), Transactions: cmp.Or(tuned.KV.Transactions, transactions), Seed: tuned.KV.Seed, SizeOf: meter.sizeOf,
	})
	if tuned.Opened != nil {
		tuned.Opened(store)
	}
	return &Engine{store: store, meter: meter, disconnect: func() {}, stopChores: func() {}}
}

// Close fails the writes in flight, and returns once the engine's goroutines have ended.
func (e *Engine) Close() {
	e.stopChores()
	e.chores.Wait()
	if e.feed != nil {
		e.feed.Close()
	}
	e.store.Close()
	e.disconnect()
}

// Database returns the database's full name.
func (e *Engine) Database() string { return e.store.Database() }

// Log returns the database's log.
func (e *Engine) Log() *dblog.Log { return e.store.Log() }

// Metrics returns the database's metrics.
func (e *Engine) Metrics() *metrics.Set { return e.store.Metrics() }

// Heads returns the result of a strong read that starts after the call.
func (e *Engine) Heads(ctx context.Context) (*kv.Heads, error) { return e.store.Heads(ctx) }

// LastHeads returns the newest read so far. An engine that serves always has one.
func (e *Engine) LastHeads() *kv.Heads { return e.store.LastHeads() }

// Now estimates Spanner's clock from below.
func (e *Engine) Now() revision.Timestamp { return e.store.Now() }
