package history

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// keptWindows times Options.Bytes is the most that is kept for replays.
	keptWindows = 4
	keptFor     = 10 * time.Second
	// tenantsAtOnce is how many of an audience's tenants have a window read at one time.
	// Each read may take one of the few queries that a partition of the stream allows.
	tenantsAtOnce = 3
)

// Options configure Windows.
type Options struct {
	// Bytes caps one window, apart from its first commit.
	Bytes int64
	// OnRebuilt hears of each commit that a direct read brought first.
	OnRebuilt func()
	// OnExternalWrite hears of each external write that a window comes across.
	OnExternalWrite func(changestream.Transaction)
	// OnHeld hears of each change in the bytes of the windows kept for replays. It may be nil.
	OnHeld func(change int64)
}

// Windows reads the past in periods that fit in memory. It keeps those of replays
// a while, so that watches which resume from one period read it once.
//
// Each Reader that has a request has one goroutine, which asks for a turn before each window.
// So readers are served in rotation, however many watches each has.
type Windows struct {
	store   *kv.Store
	options Options
	turns   [audiences]*semaphore.Weighted

	running context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup

	mu sync.Mutex
	// kept has the window that was used longest ago first.
	kept  []*keptWindow
	bytes int64
	// Invariant: no kept window answers a waiting request.
	waiting map[*request]bool
	// served has the readers that have a goroutine.
	served map[Reader]bool
}

type keptWindow struct {
	*Window
	// nextSize suits the window after this one.
	nextSize WindowSize
	used     time.Time
}

func (w *keptWindow) answers(from revision.Revision) bool { return w.From <= from && from < w.Through }

// request asks for a window with the changes just above from.
type request struct {
	reader   Reader
	from, to revision.Revision
	size     WindowSize

	// answer or err is set before done is closed.
	done   chan struct{}
	answer *keptWindow
	err    error
}

// NewWindows returns a reader of store's past.
func NewWindows(store *kv.Store, options Options) *Windows {
	w := &Windows{store: store, options: options, waiting: map[*request]bool{}, served: map[Reader]bool{}}
	w.running, w.stop = context.WithCancel(context.Background())
	for audience := range w.turns {
		w.turns[audience] = semaphore.NewWeighted(tenantsAtOnce)
	}
	return w
}

// Run drops old windows until ctx ends. It then stops serving replays, and waits for their reads.
func (w *Windows) Run(ctx context.Context) {
	for pause.For(ctx, keptFor) {
		w.mu.Lock()
		w.trim()
		w.mu.Unlock()
	}
	w.mu.Lock()
	w.stop()
	w.mu.Unlock()
	w.workers.Wait()
}

// find returns a kept window, or else queues the request.
func (w *Windows) find(asked request) (*keptWindow, *request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if i := slices.IndexFunc(w.kept, func(k *keptWindow) bool { return k.answers(asked.from) }); i >= 0 {
		found := w.kept[i]
		found.used = time.Now()
		w.kept = append(slices.Delete(w.kept, i, i+1), found)
		return found, nil
	}
	asked.done = make(chan struct{})
	w.waiting[&asked] = true
	if !w.served[asked.reader] && w.running.Err() == nil {
		w.served[asked.reader] = true
		w.workers.Go(func() { w.serve(asked.reader) })
	}
	return nil, &asked
}

func (w *Windows) withdraw(asked *request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.waiting, asked)
}

// serve alternates between the reader's watch furthest behind, whose windows serve
// all the others on its way, and its nearest, which should not wait for that.
func (w *Windows) serve(reader Reader) {
	turn := w.turns[reader.Audience]
	for furthest := true; turn.Acquire(w.running, 1) == nil; furthest = !furthest {
		next := w.pick(reader, furthest)
		if next == nil {
			turn.Release(1)
			return
		}
		w.readFor(*next)
		turn.Release(1)
	}
}

// pick returns a copy of one of the reader's requests, which stops short of what is kept.
// If there is none, the reader's goroutine must end.
func (w *Windows) pick(reader Reader, furthest bool) (next *request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for asked := range w.waiting {
		if asked.reader == reader && (next == nil || (asked.from < next.from) == furthest) {
			next = asked
		}
	}
	if next == nil {
		delete(w.served, reader)
		return nil
	}
	next = new(*next)
	for _, kept := range w.kept {
		if kept.From > next.from {
			next.to = min(next.to, kept.From)
		}
	}
	return next
}

// readFor reads a request's window, and answers every request that the window or its error is for.
func (w *Windows) readFor(picked request) {
	ctx, cancel := context.WithTimeoutCause(w.running, replayBudget, errTooFarBehind)
	defer cancel()
	read, err := w.Read(ctx, picked.from, picked.to, &picked.size)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	kept := &keptWindow{Window: read, nextSize: picked.size, used: time.Now()}
	if err == nil {
		w.kept = append(w.kept, kept)
		w.countKept(read.bytes)
	}
	for asked := range w.waiting {
		if asked.from == picked.from || err == nil && kept.answers(asked.from) {
			asked.answer, asked.err = kept, err
			close(asked.done)
			delete(w.waiting, asked)
		}
	}
	w.trim()
}

// trim keeps the last two windows whatever their size, as readers take turns between two watches.
func (w *Windows) trim() {
	for len(w.kept) > 0 && time.Since(w.kept[0].used) >= keptFor || len(w.kept) > 2 && w.bytes > keptWindows*w.options.Bytes {
		w.countKept(-w.kept[0].bytes)
		w.kept = slices.Delete(w.kept, 0, 1)
	}
}

func (w *Windows) countKept(change int64) {
	w.bytes += change
	if w.options.OnHeld != nil {
		w.options.OnHeld(change)
	}
}
