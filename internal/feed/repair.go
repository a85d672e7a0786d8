package feed

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/sequencer"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// repairAfter, with the timer of the heads, stays inside the three seconds
	// that a consistent read waits for the watch cache.
	repairAfter         = 1500 * time.Millisecond
	repairCheckInterval = 100 * time.Millisecond
	repairTimeout       = 30 * time.Second
	// suspectAfter rounds of repair, the poller may have lost a partition.
	suspectAfter = 10
)

// repairLive rebuilds the commits that the stream has not delivered in time.
func (f *Feed) repairLive(live *liveState, suspect chan<- struct{}) {
	rounds := 0
	for sleep(live.ended, repairCheckInterval) {
		if f.Stalled() < repairAfter {
			continue
		}
		f.mu.Lock()
		gaps := live.sequencer.Gaps()
		f.mu.Unlock()
		err := f.repair(live.ended, gaps, func(commit *table.Commit) error {
			f.mu.Lock()
			defer f.mu.Unlock()
			if f.add(live, commit) {
				f.metrics.Repairs.Inc()
			}
			return nil
		})
		switch {
		case errors.Is(err, table.ErrHistoryGone), errors.Is(err, table.ErrBadManifest):
			live.abandon(err)
		case err != nil && live.ended.Err() == nil:
			klog.ErrorS(err, "Rebuilding commits that the change stream has not delivered")
		case err == nil:
			if rounds++; rounds%suspectAfter == 0 {
				select {
				case suspect <- struct{}{}:
				default:
				}
			}
		}
	}
}

func (f *Feed) repair(ctx context.Context, gaps []sequencer.Gap, add func(*table.Commit) error) error {
	ctx, cancel := context.WithTimeout(ctx, repairTimeout)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(revision.Lanes)
	for _, gap := range gaps {
		group.Go(func() error { return f.store.Rebuild(ctx, gap.Lane, gap.At, gap.First-1, add) })
	}
	return group.Wait()
}
