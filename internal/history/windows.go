package history

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/kv"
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

// Windows reads the past in stretches that fit in memory. It keeps those of replays
// a while, so that watches which resume from one period read it once.
type Windows struct {
	store   *kv.Store
	options Options
	// changed wakes Run.
	changed chan struct{}

	mu sync.Mutex
	// kept has the window that was used longest ago first.
	kept  []*keptWindow
	bytes int64
	// Invariant: no kept window answers a waiting request.
	waiting  map[*request]bool
	underWay [audiences]int
	turns    map[Reader]turn
	picks    int64
}

// turn is a reader's last.
type turn struct {
	// pick orders turns, so that the reader that has waited longest goes next.
	pick               int64
	furthest, underWay bool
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
	return &Windows{store: store, options: options, changed: make(chan struct{}, 1), waiting: map[*request]bool{}, turns: map[Reader]turn{}}
}

// Run serves replays until ctx ends.
func (w *Windows) Run(ctx context.Context) {
	var reads sync.WaitGroup
	defer reads.Wait()
	for ctx.Err() == nil {
		if next := w.pick(); next != nil {
			reads.Go(func() { w.serve(ctx, *next) })
			continue
		}
		select {
		case <-ctx.Done():
		case <-w.changed:
		case <-time.After(keptFor):
		}
	}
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
	w.wake()
	return nil, &asked
}

func (w *Windows) wake() {
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

func (w *Windows) withdraw(asked *request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.waiting, asked)
}

func (w *Windows) serve(ctx context.Context, picked request) {
	ctx, cancel := context.WithTimeoutCause(ctx, replayBudget, errTooFarBehind)
	defer cancel()
	read, err := w.Read(ctx, picked.from, picked.to, &picked.size)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	w.answer(picked, read, err)
}

// pick returns a copy of the request that goes next, which stops short of what is kept.
func (w *Windows) pick() (next *request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.trim()
	for asked := range w.waiting {
		free := !w.turns[asked.reader].underWay && w.underWay[asked.reader.Audience] < tenantsAtOnce
		if free && (next == nil || w.goesBefore(asked, next)) {
			next = asked
		}
	}
	if next == nil {
		return nil
	}
	next = new(*next)
	w.picks++
	w.underWay[next.reader.Audience]++
	w.turns[next.reader] = turn{pick: w.picks, furthest: !w.turns[next.reader].furthest, underWay: true}
	for _, kept := range w.kept {
		if kept.From > next.from {
			next.to = min(next.to, kept.From)
		}
	}
	return next
}

// goesBefore alternates a reader's turns between its watch furthest behind, whose windows
// serve all the others on its way, and its nearest, which should not wait for that.
func (w *Windows) goesBefore(a, b *request) bool {
	switch last := w.turns[a.reader]; {
	case a.reader != b.reader:
		return last.pick < w.turns[b.reader].pick
	case last.furthest:
		return a.from > b.from
	default:
		return a.from < b.from
	}
}

func (w *Windows) answer(picked request, read *Window, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	ended := w.turns[picked.reader]
	ended.underWay = false
	w.turns[picked.reader] = ended
	w.underWay[picked.reader.Audience]--
	kept := &keptWindow{Window: read, nextSize: picked.size, used: time.Now()}
	if err == nil {
		w.kept = append(w.kept, kept)
		w.hold(read.bytes)
	}
	for asked := range w.waiting {
		if asked.from == picked.from || err == nil && kept.answers(asked.from) {
			asked.answer, asked.err = kept, err
			close(asked.done)
			delete(w.waiting, asked)
		}
	}
	w.trim()
	w.wake()
}

// trim keeps the last two windows whatever their size, as readers take turns between two watches.
func (w *Windows) trim() {
	for len(w.kept) > 0 && time.Since(w.kept[0].used) >= keptFor || len(w.kept) > 2 && w.bytes > keptWindows*w.options.Bytes {
		w.hold(-w.kept[0].bytes)
		w.kept = slices.Delete(w.kept, 0, 1)
	}
}

func (w *Windows) hold(change int64) {
	w.bytes += change
	if w.options.OnHeld != nil {
		w.options.OnHeld(change)
	}
}
