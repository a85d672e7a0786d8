package feed

import (
	"context"
	"errors"

	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// catchUp brings the sink to a fresh read of the heads in bounded memory, and goes
// live from there. It returns nil when the feed is closed.
func (f *Feed) catchUp(ctx context.Context, cause error) *liveState {
	replay := f.NewReplay(table.Range{})
	replay.toleratesExternalWrites = f.options.OnHandEdit != nil
	for {
		state, err := f.store.Heads(ctx)
		if err == nil && errors.Is(cause, errOverflow) {
			if err = f.publishUpTo(ctx, replay, state.Revision); errors.Is(err, table.ErrHistoryGone) {
				cause, err = err, nil
			}
		}
		if err == nil {
			if !errors.Is(cause, errOverflow) {
				f.skipTo(state, cause)
			}
			return f.goLive(ctx, state)
		}
		if !sleep(ctx, retryPause) {
			return nil
		}
		klog.ErrorS(err, "The change feed has not caught up yet")
	}
}

func (f *Feed) publishUpTo(ctx context.Context, replay *Replay, target revision.Revision) error {
	// With no live state, only this goroutine moves f.published.
	for f.published < target {
		changes, through, err := replay.Next(ctx, f.published, target)
		if err != nil {
			return err
		}
		f.mu.Lock()
		f.stage(changes)
		f.publish(through)
		f.mu.Unlock()
	}
	return nil
}

// skipTo gives up on the changes up to state.
func (f *Feed) skipTo(state *kv.Heads, cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case errors.Is(cause, errHandEdited):
		f.reportHandEdit(state.ReadAt, nil)
		// The edit moved no revision forward, yet those who are up to date missed it.
		f.discontinue(max(state.Revision, f.published+1))
	case errors.Is(cause, table.ErrBadManifest):
		f.discontinue(state.Revision)
	default:
		// The oldest changes have outlived version retention, but the rest can be replayed.
		if state.Reset > f.published {
			f.discontinue(state.Reset)
		}
		f.jumpTo(state.Revision)
	}
}
