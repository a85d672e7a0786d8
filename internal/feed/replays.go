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
	// tenantsAtOnce is how many of an audience's tenants have a window read at one time.
	// Each read may take one of the few queries that a partition of the stream allows.
	tenantsAtOnce = 3
)

// replays reads windows for every Replay, and keeps them a while, so that watches
// which resume from one period read it once.
type replays struct {
	feed *Feed
	// asked wakes one of an audience's goroutines.
	asked [audiences]chan struct{}

	mu sync.Mutex
	// kept has the window that was used longest ago first.
	kept  []*keptWindow
	bytes int64
	// Invariant: no kept window answers a waiting request.
	waiting [audiences]map[*request]bool
	turns   map[Reader]turn
	picks   int64
}

// turn is a reader's last.
type turn struct {
	// pick orders turns, so that the reader that has waited longest goes next.
	pick               int64
	furthest, underWay bool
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
	reader   Reader
	from, to revision.Revision
	size     windowSize

	// answer or err is set before done is closed.
	done   chan struct{}
	answer *keptWindow
	err    error
}

func startReplays(ctx context.Context, f *Feed) *replays {
	r := &replays{feed: f, turns: map[Reader]turn{}}
	for audience := range audiences {
		r.asked[audience], r.waiting[audience] = make(chan struct{}, 1), map[*request]bool{}
	}
	for audience := range audiences {
		for range tenantsAtOnce {
			f.workers.Go(func() { r.serve(ctx, audience) })
		}
	}
	return r
}

// find returns a kept window, or else queues the request.
func (r *replays) find(asked request) (*keptWindow, *request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.IndexFunc(r.kept, func(w *keptWindow) bool { return w.answers(asked.from) }); i >= 0 {
		found := r.kept[i]
		found.used, r.kept = time.Now(), append(slices.Delete(r.kept, i, i+1), found)
		return found, nil
	}
	asked.done = make(chan struct{})
	r.waiting[asked.reader.Audience][&asked] = true
	r.wake(asked.reader.Audience)
	return nil, &asked
}

func (r *replays) wake(audience Audience) {
	select {
	case r.asked[audience] <- struct{}{}:
	default:
	}
}

func (r *replays) withdraw(asked *request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.waiting[asked.reader.Audience], asked)
}

func (r *replays) serve(ctx context.Context, audience Audience) {
	for ctx.Err() == nil {
		next, found := r.pick(audience)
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
	}
}

// pick returns a copy of a request, which stops short of what is kept. A reader's turns
// alternate between its watch furthest behind, whose windows serve all the others
// on its way, and its nearest, which should not wait for that.
func (r *replays) pick(audience Audience) (next request, found bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.trim()
	for asked := range r.waiting[audience] {
		last := r.turns[asked.reader]
		better := !found || last.pick < r.turns[next.reader].pick
		if found && asked.reader == next.reader {
			better = asked.from < next.from != last.furthest
		}
		if better && !last.underWay {
			next, found = request{reader: asked.reader, from: asked.from, to: asked.to, size: asked.size}, true
		}
	}
	if !found {
		return next, false
	}
	r.picks++
	r.turns[next.reader] = turn{pick: r.picks, furthest: !r.turns[next.reader].furthest, underWay: true}
	// Another tenant may be waiting too.
	r.wake(audience)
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
	ended := r.turns[picked.reader]
	ended.underWay = false
	r.turns[picked.reader] = ended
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
