package test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/checker"
)

// probe is a watch that stays on one server, so that no reconnection hides a stall there.
type probe struct {
	name string
	done chan struct{}
	// ended is set before done is closed.
	ended time.Time
}

// probe watches everything on a server from start, or with zero from its current
// objects, until the goal or an error.
func (w *workload) probe(name string, on server, start revision.Revision) {
	p, record := &probe{name: name, done: make(chan struct{})}, &checker.Watch{Start: start}
	w.probes = append(w.probes, p)
	go func() {
		defer close(p.done)
		err := recordedClient{on, &w.history}.watch(w.t.Context(), record, func() bool { return !w.reached(record) })
		if p.ended = time.Now(); errors.Is(err, errBroken) {
			w.t.Error(err)
		}
	}()
}

func (w *workload) reached(record *checker.Watch) bool {
	goal := w.goal.Load()
	return goal != 0 && int64(record.Position()) >= goal
}

// settle is for when the faults have ended. Every backend must work again, every
// TTL run out, and every watch catch up or end within a time.
func (w *workload) settle(within time.Duration) {
	t, healed := w.t, time.Now()
	ctx, cancel := context.WithTimeout(t.Context(), 2*testkit.Patience)
	defer cancel()
	var last revision.Revision
	for i, s := range w.stores {
		client := recordedClient{s, &w.history}
		// A commit that began during the faults may still fail.
		for attempt := 0; ; attempt++ {
			op := client.put(ctx, checker.Object{Key: fmt.Sprintf("n0/last%d.%d", i, attempt)}, "a", 0)
			if last = op.Revision; op.Outcome == checker.Applied {
				break
			}
			require.Less(t, attempt, 3, "backend %d has not recovered", i)
		}
	}
	w.goal.Store(int64(last))
	for i, s := range w.stores {
		w.probe(fmt.Sprint("the watch that resumed on server ", i), s, w.firstShown())
	}
	w.history.Recovery.Within = within
	for _, p := range w.probes {
		settling := checker.Settling{Name: p.name}
		select {
		case <-p.done:
			settling.Settled, settling.After = true, p.ended.Sub(healed)
		case <-ctx.Done():
		}
		w.history.Recovery.Watches = append(w.history.Recovery.Watches, settling)
	}
	if ctx.Err() != nil {
		return // The checker says which watch it was.
	}

	for _, s := range w.stores {
		testkit.Eventually(t, "the backend is ready, and nothing is left to expire", func() bool {
			rows, _, err := s.kv.ExpiredBy(ctx, s.kv.Now().Add(time.Hour), 1)
			return s.backend.Ready(ctx) == nil && err == nil && len(rows) == 0
		})
	}
	_, err := recordedClient{w.stores[0], &w.history}.list(ctx, checker.Selector{}, 0, 0, nil)
	require.NoError(t, err)
	done := make(chan struct{})
	go func() { w.watchers.Wait(); close(done) }()
	select {
	case <-done:
	case <-ctx.Done():
		require.FailNow(t, "a watcher has not caught up")
	}
}
