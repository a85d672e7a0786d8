// Package feed turns this process's own commits, the change stream and reads of
// the lane heads into one complete sequence of changes, in revision order.
package feed

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/sequencer"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Sink takes the feed's output. Calls come one at a time, with the feed's lock
// held, and must not block for long.
type Sink interface {
	// Publish gives all the changes to objects since the last call, up to through.
	// The slice is reused.
	Publish(changes []table.Change, through revision.Revision)
	// SkipChangesUpTo says that the changes up to at will not be published. A Replay may
	// still have the later ones. Publishing goes on from there.
	SkipChangesUpTo(at revision.Revision)
	// EndWatchesBelow says that the changes up to at cannot be had: whoever has not
	// seen that revision must list again. Publishing goes on from there.
	EndWatchesBelow(at revision.Revision)
}

// Options configure a Feed. The zero value follows the stream, with repair.
type Options struct {
	// Windowed reads the stream only when the heads show an unseen commit, as a
	// following query costs the emulator CPU in proportion to all history.
	Windowed bool
	// DisableRepair leaves the stream as the only source of others' commits, so
	// that tests of it prove something.
	DisableRepair bool
	// PendingBytes caps what waits for earlier commits. Past it, the feed drops
	// that and catches up window by window.
	PendingBytes int64
	// ReplayBytes caps one window of a replay.
	ReplayBytes int64
	// OnHandEdit must not block. Without it, an external write discontinues the feed.
	OnHandEdit func(at revision.Timestamp, keys []string)
}

var (
	errOverflow   = errors.New("too many changes are waiting for earlier ones")
	errHandEdited = errors.New("the table was edited by hand")
)

// Feed is a running feed. Its lock comes before the sink's.
type Feed struct {
	store   *kv.Store
	metrics *metrics.Set
	sink    Sink
	options Options

	// unseen wakes a windowed reader.
	unseen chan struct{}
	// replaying admits one replay: a partition allows 20 readers, two for each of ten servers.
	replaying chan struct{}
	stop      context.CancelFunc
	done      chan struct{}

	mu sync.Mutex
	// live is nil while the feed catches up, which it has done since behindSince.
	live        *liveState
	behindSince time.Time
	// published is the revision that the sink has reached.
	published revision.Revision
	// committing is the sequence number that this process has in flight on each lane.
	committing [revision.Lanes]int64
	batch      []table.Change
}

// liveState is what the feed throws away when it has to catch up.
type liveState struct {
	sequencer *sequencer.Sequencer
	assembler changestream.Assembler
	// startedAt is the read that the sequencer starts from.
	startedAt revision.Timestamp
	// streamed counts the new commits that the stream brought, the last at lastStreamed.
	streamed     int
	lastStreamed time.Time
	ended        context.Context
	abandon      context.CancelCauseFunc
}

// Start becomes store's observer, and publishes every change after the current
// revision, which it first passes to sink.SkipChangesUpTo. ctx bounds only the start.
func Start(ctx context.Context, store *kv.Store, sink Sink, options Options) (*Feed, error) {
	options.PendingBytes = cmp.Or(options.PendingBytes, 128<<20)
	options.ReplayBytes = cmp.Or(options.ReplayBytes, 8<<20)
	state, err := store.Heads(ctx)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	f := &Feed{
		store: store, metrics: store.Metrics(), sink: sink, options: options,
		unseen: make(chan struct{}, 1), replaying: make(chan struct{}, 1), stop: stop, done: make(chan struct{}),
	}
	f.jumpTo(state.Revision)
	live := f.goLive(ctx, state)
	store.Observe((*observer)(f))
	go f.run(ctx, live)
	return f, nil
}

// Close stops the feed, and waits for its goroutines.
func (f *Feed) Close() {
	f.stop()
	<-f.done
	f.mu.Lock()
	defer f.mu.Unlock()
	f.live = nil
}

// Stalled returns how long watchers have been waiting for a commit known to exist.
func (f *Feed) Stalled() time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.live == nil {
		return time.Since(f.behindSince)
	}
	if since := f.live.sequencer.WaitingSince(); since != 0 {
		return f.store.Now().Sub(since)
	}
	return 0
}

func (f *Feed) run(ctx context.Context, live *liveState) {
	defer close(f.done)
	var workers sync.WaitGroup
	defer workers.Wait()
	workers.Go(func() { f.pollHeads(ctx) })
	for live != nil {
		cause := f.follow(live)
		f.mu.Lock()
		f.live, f.behindSince = nil, time.Now()
		f.mu.Unlock()
		if ctx.Err() != nil {
			return
		}
		klog.InfoS("The change feed has to catch up", "reason", cause)
		live = f.catchUp(ctx, cause)
	}
}

func (f *Feed) goLive(ctx context.Context, state *kv.Heads) *liveState {
	live := &liveState{sequencer: sequencer.New(state.Lanes), startedAt: state.ReadAt}
	live.ended, live.abandon = context.WithCancelCause(ctx)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.live = live
	return live
}

// add gives the sequencer a commit, and reports whether it was new. It needs the lock.
func (f *Feed) add(live *liveState, commit *table.Commit) bool {
	if live.ended.Err() != nil || !live.sequencer.AddCommit(commit) {
		return false
	}
	if !live.sequencer.Covers(commit) {
		f.store.RefreshHeads()
	}
	f.release(live)
	return true
}

// release publishes what the sequencer can prove complete. It needs the lock.
func (f *Feed) release(live *liveState) {
	if commits := live.sequencer.Release(); len(commits) > 0 {
		now := f.store.Now()
		for _, commit := range commits {
			f.metrics.WatchLagSeconds.Observe(max(now.Sub(commit.At), 0).Seconds())
			f.stage(commit.Changes)
		}
		f.publish(live.sequencer.Released())
	}
	pending := live.sequencer.PendingBytes() + live.assembler.Bytes()
	f.metrics.PendingBytes.Set(float64(pending))
	if pending > f.options.PendingBytes {
		live.abandon(errOverflow)
	}
}

// stage adds changes to the batch for publish, and acts on system rows. It needs the lock.
func (f *Feed) stage(changes []table.Change) {
	for i := range changes {
		switch change := &changes[i]; {
		case change.Key == table.ResetKey:
			f.publish(change.Revision - 1)
			f.discontinue(change.Revision)
		case !table.System.Contains(change.Key):
			f.batch = append(f.batch, *change)
		}
	}
}

func (f *Feed) publish(through revision.Revision) {
	f.published = max(f.published, through)
	f.sink.Publish(f.batch, f.published)
	clear(f.batch)
	f.batch = f.batch[:0]
}

func (f *Feed) jumpTo(at revision.Revision) {
	f.published = max(f.published, at)
	f.sink.SkipChangesUpTo(f.published)
}

func (f *Feed) discontinue(at revision.Revision) {
	f.published = max(f.published, at)
	f.sink.EndWatchesBelow(f.published)
}

// observer is the feed as the store sees it.
type observer Feed

func (o *observer) Committing(lane int, sequence int64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.committing[lane] = sequence
}

func (o *observer) Committed(lane int, commit *table.Commit) {
	f := (*Feed)(o)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.committing[lane] = 0
	if commit == nil {
		// It may have been applied, or have lost its place to another server's.
		f.store.RefreshHeads()
	} else if f.live != nil {
		f.add(f.live, commit)
	}
}

func (o *observer) HeadsRead(state *kv.Heads) {
	f := (*Feed)(o)
	f.mu.Lock()
	defer f.mu.Unlock()
	live := f.live
	if live == nil || live.ended.Err() != nil {
		return
	}
	if err := live.sequencer.AddHeads(state.ReadAt, state.Lanes); err != nil {
		live.abandon(errors.Join(errHandEdited, err))
		return
	}
	f.release(live)
	if f.options.Windowed && live.sequencer.WaitingSince() != 0 {
		select {
		case f.unseen <- struct{}{}:
		default:
		}
	}
}
