// Package feed turns this process's own commits, the change stream and direct
// reads into one complete sequence of changes, in revision order.
//
//	own commits ─────────────┐
//	change stream ───────────┼─▶ machine ─▶ Sink
//	direct reads of commits ─┤      │ asks for
//	heads ───────────────────┘      └─▶ the heads, a direct read of a gap, a window
//
// Read machine.go first. It makes every decision, and has no goroutines; loop.go
// runs it. The stream and direct reads race, and the sequencer drops
// whichever comes second. A feed that falls too far behind catches up in the windows
// of package history.
package feed

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/spannerstore/spannerstore/internal/dblog"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Sink takes the feed's output. Calls come one at a time, and must not block for long.
type Sink interface {
	// Publish gives all the changes to objects since the last call, up to through.
	Publish(changes []table.Change, through revision.Revision)
	// SkipChangesUpTo says that those changes will not be published. A Replay may
	// still have the later ones. Publishing goes on from there.
	SkipChangesUpTo(at revision.Revision)
	// EndWatchesBelow says that the changes up to at cannot be had: whoever has not
	// seen that revision must list again. Publishing goes on from there.
	EndWatchesBelow(at revision.Revision)
}

// Options configure a Feed. The zero value follows the stream, and races it with direct reads.
type Options struct {
	// NoStandingQuery gets commits by direct reads, and only sweeps the stream for external writes.
	NoStandingQuery bool
	// SweepInterval is the time between those sweeps.
	SweepInterval time.Duration
	// PendingBytes caps what waits for earlier commits. Past it, the feed catches up in windows.
	PendingBytes int64
	// WindowBytes caps one window, apart from its first commit.
	WindowBytes int64
	// OnExternalWrite must not block, and must lead to a reset. Without it, such a write ends every watch.
	OnExternalWrite func(at revision.Timestamp, keys []string)
	// OnWindowBytes hears of each change in the bytes of the windows kept for replays.
	OnWindowBytes func(change int64)
}

// Feed is a running feed.
type Feed struct {
	store   *kv.Store
	metrics *metrics.Set
	log     *dblog.Log
	sink    Sink
	options Options
	windows *history.Windows
	// readBudget limits the direct reads that are made for delayed answers.
	readBudget *rate.Limiter
	slowWaits  *rate.Limiter

	events  chan func(*machine)
	closed  <-chan struct{}
	stop    context.CancelFunc
	workers sync.WaitGroup

	// The loop copies these from the machine, for other goroutines.
	published    atomic.Int64
	readsAreSlow atomic.Bool
	mu           sync.Mutex
	stall        stall
	others       othersLag
	// advance, unless it is nil, is closed when published next rises.
	advance chan struct{}
}

type stall struct {
	since revision.Timestamp
	state state
	cause error
}

// Start becomes store's observer, and publishes every change after the current
// revision, which it first passes to sink.SkipChangesUpTo. ctx bounds only the start.
func Start(ctx context.Context, store *kv.Store, sink Sink, options Options) (*Feed, error) {
	options.SweepInterval = cmp.Or(options.SweepInterval, 5*time.Second)
	options.PendingBytes = cmp.Or(options.PendingBytes, 128<<20)
	options.WindowBytes = cmp.Or(options.WindowBytes, 8<<20)
	heads, err := store.Heads(ctx)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	f := &Feed{
		store: store, metrics: store.Metrics(), log: store.Log(),
		sink: sink, options: options, events: make(chan func(*machine), 64), closed: ctx.Done(), stop: stop,
		readBudget: rate.NewLimiter(budgetPerSecond, budgetBurst), slowWaits: rate.NewLimiter(slowWaitsPerSecond, slowWaitsBurst),
	}
	f.published.Store(int64(heads.Revision))
	sink.SkipChangesUpTo(heads.Revision)
	store.Observe(storeEvents{f})
	f.windows = history.NewWindows(store, history.Options{
		Bytes: options.WindowBytes, OnHeld: options.OnWindowBytes,
		OnRebuilt: func() { f.countRebuilt(!options.NoStandingQuery) }, OnExternalWrite: f.streamed,
	})
	f.workers.Go(func() { f.windows.Run(ctx) })
	f.workers.Go(func() { f.run(ctx, heads) })
	f.workers.Go(func() { f.readStream(ctx, heads.ReadAt) })
	return f, nil
}

// Close stops the feed, and waits for its goroutines.
func (f *Feed) Close() {
	f.stop()
	f.workers.Wait()
}

// NewReplay returns a replay of the changes that are wanted, which is served until Close.
func (f *Feed) NewReplay(wanted func(*table.Change) bool, reader history.Reader) *history.Replay {
	return f.windows.NewReplay(wanted, reader)
}

// Await says that a consistent read waits for a revision that the store has just
// given as current. The feed then reads what it lacks at once.
func (f *Feed) Await(rev revision.Revision) {
	if rev > revision.Revision(f.published.Load()) {
		f.send(func(m *machine) { m.awaited(rev) })
	}
}

// Stalled returns an error that says why, if nothing has been published for longer
// than limit, though a commit is known to exist.
func (f *Feed) Stalled(limit time.Duration) error {
	f.mu.Lock()
	stall := f.stall
	f.mu.Unlock()
	waited := f.store.Now().Sub(stall.since)
	switch {
	case stall.since == 0 || waited <= limit:
		return nil
	case stall.cause == nil:
		return fmt.Errorf("stalled for %s: Spanner has not delivered a commit", waited.Round(time.Second))
	default:
		return fmt.Errorf("stalled for %s, and the feed is %s: %w", waited.Round(time.Second), stall.state, stall.cause)
	}
}

// send waits only for the loop, which never waits for Spanner.
func (f *Feed) send(event func(*machine)) {
	select {
	case f.events <- event:
	case <-f.closed:
	}
}

func (f *Feed) countRebuilt(repair bool) {
	f.metrics.FetchedCommits.Inc()
	if repair {
		f.metrics.Repairs.Inc()
	}
}

// storeEvents is the kv.Observer that passes what the store learns to the machine.
type storeEvents struct{ feed *Feed }

func (s storeEvents) Committing(lane int, sequence int64) {
	s.feed.send(func(m *machine) { m.committing(lane, sequence) })
}

func (s storeEvents) Committed(lane int, commit *table.Commit) {
	s.feed.send(func(m *machine) { m.committed(lane, commit) })
}

func (s storeEvents) HeadsRead(heads *kv.Heads) {
	s.feed.send(func(m *machine) { m.headsRead(heads) })
}
