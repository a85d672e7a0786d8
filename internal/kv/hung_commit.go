package kv

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/table"
)

// A commit that hangs inside Spanner keeps its rows locked, and every strong read of them waits. One of those
// rows is a lane, so nobody can read the heads. This file keeps clients' reads and writes of other rows going.
// Watches must wait: the commit may have a timestamp already, and no later change can be sent before it.

const (
	// soonestHang is several times what a commit takes that is merely slow.
	soonestHang   = 250 * time.Millisecond
	probeInterval = time.Second
)

var (
	errLocked      = errors.New("the read waits for a commit that hangs")
	errLanesLocked = errors.New("a lane has not answered, while other rows do")
)

// hangState says whether a commit seems to hang. A mistake costs time or calls, and never a wrong answer.
type hangState struct {
	watched atomic.Bool
	// answered is when a probe was last answered, or nil.
	answered atomic.Pointer[time.Time]
	// keys has one read for each key that writes wait for.
	keys singleflight.Group

	mu sync.Mutex
	// noticed is done from the moment that a hang is noticed. It is replaced when the hang is over.
	noticed context.Context
	notice  context.CancelFunc
}

func (h *hangState) signal() context.Context {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.noticed
}

func (h *hangState) set(hangs bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if hangs {
		h.notice()
	} else if h.noticed == nil || h.noticed.Err() != nil {
		h.noticed, h.notice = context.WithCancel(context.Background())
	}
}

// WatchForHungCommits is for a server, which reads the heads often and may write. The emulator has no locks.
func (s *Store) WatchForHungCommits() { s.hang.watched.Store(s.parallel) }

// CommitHangs reports whether the heads cannot be read, though other rows can.
func (s *Store) CommitHangs() bool { return s.hang.signal().Err() != nil }

// Silence returns how long ago Spanner last answered a read of the heads, or a probe in its place.
func (s *Store) Silence() time.Duration {
	silence := time.Since(s.LastHeads().received)
	if probed := s.hang.answered.Load(); probed != nil {
		return min(silence, time.Since(*probed))
	}
	return silence
}

// probeIfOverdue runs beside a read of the heads, until stop. It tells a hang from an outage by a row that is never written.
func (s *Store) probeIfOverdue(ctx context.Context) (stop func()) {
	if !s.hang.watched.Load() {
		return func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	overdue, ended := s.paces.heads.overdueAfter(), make(chan struct{})
	probes := time.AfterFunc(max(2*overdue, soonestHang), func() {
		defer close(ended)
		for running := true; running; running = pause.For(ctx, probeInterval) {
			_, err := s.readHedged(ctx, &pace{fixed: latestOverdue}, table.Read{Keys: []string{table.OriginKey}, Tag: "probe"})
			// If Spanner has only just come back, the heads are about to be answered too.
			if err != nil || !pause.For(ctx, overdue) {
				continue
			}
			if !s.CommitHangs() {
				s.log.Failure(errLanesLocked, "A commit seems to hang in Spanner, and watches wait for it")
			}
			s.hang.answered.Store(new(time.Now()))
			s.hang.set(true)
		}
	})
	return func() {
		cancel()
		if !probes.Stop() {
			<-ended
		}
	}
}

// untilHang returns a context that also ends, with the cause errLocked, once a commit has been known to hang for patience.
func (s *Store) untilHang(ctx context.Context, patience time.Duration) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	forget := context.AfterFunc(s.hang.signal(), func() {
		if pause.For(ctx, patience) {
			cancel(errLocked)
		}
	})
	return ctx, func() {
		forget()
		cancel(nil)
	}
}

// forClient returns what withLanes does, or while a commit hangs the same rows with no Lanes.
func (s *Store) forClient(ctx context.Context, read table.Read, withLanes func(context.Context) (*Heads, error)) (*Heads, error) {
	if !s.CommitHangs() {
		waiting, stop := s.untilHang(ctx, 0)
		defer stop()
		if heads, err := withLanes(waiting); err == nil || !errors.Is(context.Cause(waiting), errLocked) {
			return heads, err
		}
	}
	return s.readWithoutLanes(ctx, read)
}

// readWithoutLanes takes the end of the read's own microsecond for the current revision. That is above every
// commit that has been answered, and below every later one. It then sees to it that there is a later one,
// so that the revision is not in the future when the lanes can be read again.
func (s *Store) readWithoutLanes(ctx context.Context, read table.Read) (*Heads, error) {
	state, err := s.readSystemRows(ctx, &pace{fixed: latestOverdue}, read)
	if err != nil {
		return nil, err
	}
	state.Revision = state.ReadAt.Last()
	pulse := table.Write{
		Key: table.PulseKey, Expect: table.AnyRevision,
		When: func(last *table.Row) bool { return last == nil || last.Revision < state.Revision },
	}
	for {
		// A pulse may be repeated, and a reader must not be told that its call may have had an effect.
		if _, err := s.Write(ctx, pulse); !errors.Is(err, table.ErrUnknownOutcome) {
			return state, err
		}
	}
}

// writeOnceUnlocked is for a write that may meet a lock. It joins its line only once its rows can be
// read. So a write to a locked row delays no other, and takes no transaction while it waits.
func (s *Store) writeOnceUnlocked(ctx context.Context, w table.Write) (table.Result, error) {
	for {
		if err := s.awaitUnlocked(ctx, &w); err != nil {
			return table.Result{}, err
		}
		pending, err := s.prepare(ctx, w)
		if err != nil {
			return table.Result{}, err
		}
		if _, err := s.queue.add(pending); err != nil {
			return table.Result{}, err
		}
		// A write that met a lock has had no effect.
		if result, err := s.wait(pending); !errors.Is(err, errLocked) {
			return result, err
		}
	}
}

func (s *Store) awaitUnlocked(ctx context.Context, w *table.Write) error {
	read := table.Read{Keys: append([]string{w.Key}, w.Guard.Keys...), KeysOnly: true, Tag: "probe"}
	answer := s.hang.keys.DoChan(w.Key, func() (any, error) { return s.readHedged(s.running, &s.paces.rows, read) })
	select {
	case <-ctx.Done():
		return ctx.Err()
	case answered := <-answer:
		// The committer knows what to do about any other failure.
		if errors.Is(answered.Err, errNoAnswer) {
			return fmt.Errorf("reading before the write: %w", answered.Err)
		}
		return nil
	}
}
