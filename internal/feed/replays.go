package feed

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// keptWindows times Options.WindowBytes is the most that is kept for replays.
	keptWindows = 4
	keptFor     = 10 * time.Second
)

// replays reads windows for every Replay, and keeps them a while, so that watches
// which resume from one period read it once.
type replays struct {
	feed *Feed
	// asked wakes an audience's reader.
	asked [audiences]chan struct{}

	mu sync.Mutex
	// kept has the window that was used longest ago first.
	kept  []*keptWindow
	bytes int64
	// Invariant: no kept window answers a waiting request.
	waiting [audiences]map[*request]bool
}

type keptWindow struct {
	*window
	// nextSize suits the window after this one.
	nextSize windowSize
	used     time.Time
}

func (w *keptWindow) answers(from revision.Revision) bool { return w.from <= from && from < w.through }

// request asks for a window with the changes just above from.
type request struct {
	from, to revision.Revision
	size     windowSize

	// answer or err is set before done is closed.
	done   chan struct{}
	answer *keptWindow
	err    error
}

func startReplays(ctx context.Context, f *Feed) *replays {
	r := &replays{feed: f}
	for audience := range audiences {
		r.asked[audience], r.waiting[audience] = make(chan struct{}, 1), map[*request]bool{}
	}
	for audience := range audiences {
		f.workers.Go(func() { r.serve(ctx, audience) })
	}
	return r
}

// find returns a kept window, or else queues the request.
func (r *replays) find(audience Audience, asked request) (*keptWindow, *request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.IndexFunc(r.kept, func(w *keptWindow) bool { return w.answers(asked.from) }); i >= 0 {
		found := r.kept[i]
		found.used, r.kept = time.Now(), append(slices.Delete(r.kept, i, i+1), found)
		return found, nil
	}
	asked.done = make(chan struct{})
	r.waiting[audience][&asked] = true
	select {
	case r.asked[audience] <- struct{}{}:
	default:
	}
	return nil, &asked
}

func (r *replays) withdraw(audience Audience, asked *request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.waiting[audience], asked)
}

// serve takes turns between the watch furthest behind, whose windows serve all
// the others on its way, and the nearest, which should not wait for that.
func (r *replays) serve(ctx context.Context, audience Audience) {
	for furthest := true; ctx.Err() == nil; {
		next, found := r.pick(audience, furthest)
		if !found {
			select {
			case <-ctx.Done():
			case <-r.asked[audience]:
			case <-time.After(keptFor):
			}
			continue
		}
		bounded, cancel := context.WithTimeoutCause(ctx, replayBudget, errTooFarBehind)
		read, err := r.feed.readWindow(bounded, next.from, next.to, &next.size)
		if err != nil && bounded.Err() != nil {
			err = context.Cause(bounded)
		}
		cancel()
		r.answer(next, read, err)
		furthest = !furthest
	}
}

// pick returns a copy of a request, which stops short of what is kept.
func (r *replays) pick(audience Audience, furthest bool) (next request, found bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.trim()
	for asked := range r.waiting[audience] {
		if !found || asked.from < next.from == furthest {
			next, found = request{from: asked.from, to: asked.to, size: asked.size}, true
		}
	}
	for _, w := range r.kept {
		if w.from > next.from {
			next.to = min(next.to, w.from)
		}
	}
	return next, found
}

func (r *replays) answer(picked request, read *window, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	kept := &keptWindow{window: read, nextSize: picked.size, used: time.Now()}
	if err == nil {
		r.kept = append(r.kept, kept)
		r.hold(read.bytes)
	}
	for _, waiting := range r.waiting {
		for asked := range waiting {
			if asked.from == picked.from || err == nil && kept.answers(asked.from) {
				asked.answer, asked.err = kept, err
				close(asked.done)
				delete(waiting, asked)
			}
		}
	}
	r.trim()
}

// trim keeps the last two windows whatever their size, as readers take turns between two watches.
func (r *replays) trim() {
	for len(r.kept) > 0 && time.Since(r.kept[0].used) >= keptFor || len(r.kept) > 2 && r.bytes > keptWindows*r.feed.options.WindowBytes {
		r.hold(-r.kept[0].bytes)
		r.kept = slices.Delete(r.kept, 0, 1)
	}
}

func (r *replays) hold(change int64) {
	if r.bytes += change; r.feed.options.OnWindowsHeld != nil {
		r.feed.options.OnWindowsHeld(change)
	}
}
