package feed

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// sweepInterval is how often a windowed feed looks for external writes, which move no lane.
	sweepInterval = 5 * time.Second
	// Each query keeps a core of the emulator busy. Under steady writes the reader
	// rests restFactor times as long, so that it does not starve the writers.
	restFactor = 3
	// restUntil keeps a window and the rest after it well short of repairAfter.
	restUntil = repairAfter / 4
)

// readWindows reads the stream whenever the heads show another server's commit.
func (f *Feed) readWindows(ctx context.Context, live *liveState, poller *changestream.Poller) error {
	sweep := time.NewTicker(sweepInterval)
	defer sweep.Stop()
	for {
		var err error
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-sweep.C:
			err = poller.ReadUntil(ctx, f.store.LastHeads().ReadAt)
		case <-f.unseen:
			if f.missesOthersCommit(live) {
				err = f.readWindow(ctx, live, poller)
			}
		}
		if err != nil {
			return err
		}
	}
}

func (f *Feed) readWindow(ctx context.Context, live *liveState, poller *changestream.Poller) error {
	started, before, end := time.Now(), f.streamed(live), f.store.LastHeads().ReadAt
	if err := poller.ReadEnoughUntil(ctx, end, func() bool { return f.holdsUpTo(live, end) }); err != nil {
		return err
	}
	// A single commit is no sign of steady writes, and the next one should not wait.
	if took := time.Since(started); f.streamed(live) > before+1 {
		sleep(ctx, min(restFactor*took, restUntil-took))
	}
	return nil
}

func (f *Feed) streamed(live *liveState) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return live.streamed
}

// holdsUpTo reports whether no read of the heads up to end is still waiting for a commit.
func (f *Feed) holdsUpTo(live *liveState, end revision.Timestamp) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	since := live.sequencer.WaitingSince()
	return since == 0 || since > end
}

// missesOthersCommit is false if all that is missing is this process's own commits in flight.
func (f *Feed) missesOthersCommit(live *liveState) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, gap := range live.sequencer.Gaps() {
		if gap.First != gap.Last || gap.First != f.committing[gap.Lane] {
			return true
		}
	}
	return false
}

// headsAreFresh reports whether a windowed feed can skip a timed read of the heads:
// one has just been made, or it is still waiting for what a recent one showed.
func (f *Feed) headsAreFresh() bool {
	if !f.options.Windowed {
		return false
	}
	age := f.store.Now().Sub(f.store.LastHeads().ReadAt)
	return age < busyHeadsInterval/4 || age < quietHeadsInterval && f.Stalled() > 0
}
