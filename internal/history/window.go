package history

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sort"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// A series of windows starts small, as nothing is known yet of the size of its commits.
	firstWindowCommits = 64
	mostWindowCommits  = 4096
	windowGrowth       = 4
	// windowTimeout is when a window is given up for a smaller one.
	windowTimeout = 8 * time.Second
)

// Window is a period of history that fits in memory: every change above From and up to
// Through. It is shared, and never modified.
type Window struct {
	From, Through revision.Revision
	Changes       []table.Change
	bytes         int64
}

// After returns the changes above rev.
func (w *Window) After(rev revision.Revision) []table.Change {
	return w.Changes[sort.Search(len(w.Changes), func(i int) bool { return w.Changes[i].Revision > rev }):]
}

// WindowSize is the most commits that the next window of a series takes. Zero is the first.
type WindowSize int64

func (s WindowSize) commits() int64 { return cmp.Or(int64(s), firstWindowCommits) }

func (s *WindowSize) set(commits float64) { *s = WindowSize(min(max(commits, 1), mostWindowCommits)) }

// Read returns a window that starts at or below from, and ends above it.
// It ends no later than the microsecond of to, which must be above from and not in the future.
//
// Invariant: each try is shorter than the last, and one that cannot be shortened
// has no limit on bytes or time. So a commit of any size is crossed.
func (w *Windows) Read(ctx context.Context, from, to revision.Revision, size *WindowSize) (*Window, error) {
	if earliest := w.store.LastHeads().Earliest(); from < earliest {
		// There was nothing to change before the origin.
		return &Window{From: from, Through: earliest}, nil
	}
	first, last := (from + 1).Timestamp(), to.Timestamp()
	if first <= 1 {
		return nil, table.ErrVersionsExpired
	}
	start, err := w.store.HeadsAt(ctx, first-1)
	if err != nil {
		return nil, err
	}
	for cutBefore := false; ; {
		end, err := w.endOfWindow(ctx, start, last, size.commits())
		if err != nil {
			return nil, err
		}
		began, count := time.Now(), float64(end.Lanes.CommitsSince(&start.Lanes))
		read, err := w.windowBetween(ctx, start, end)
		overflow, overflowed := errors.AsType[*overflowError](err)
		switch {
		case err == nil:
			// The next window aims at half the limits.
			room := min(float64(w.options.Bytes)/float64(2*read.bytes+1), float64(windowTimeout)/float64(2*time.Since(began)+1))
			if count > 0 {
				size.set(min(count*room, windowGrowth*float64(size.commits())))
			}
			return read, nil
		case overflowed:
			// The first cut is usually right. Direct reads go backwards, and so mislead it.
			if cutBefore {
				size.set(count / 2)
			}
			last, cutBefore = overflow.fitsUntil, true
		case errors.Is(err, errWindowTimeout):
			size.set(count / windowGrowth)
		case errors.Is(err, table.ErrBadLane) || errors.Is(err, ErrExternalWrite):
			return nil, fmt.Errorf("%w: %w", table.ErrHistoryGone, err)
		default:
			size.set(count / 2)
			return nil, err
		}
	}
}

// endOfWindow returns the heads at last, or else at a time by which between half
// of most and most commits have followed start. Only tied commits can make it more.
func (w *Windows) endOfWindow(ctx context.Context, start *kv.Heads, last revision.Timestamp, most int64) (*kv.Heads, error) {
	count := func(heads *kv.Heads) int64 { return heads.Lanes.CommitsSince(&start.Lanes) }
	low := start
	high, err := w.store.HeadsAt(ctx, last)
	if err != nil || count(high) <= most {
		return high, err
	}
	for step := 0; high.ReadAt-low.ReadAt > 1 && 2*count(low) < most; step++ {
		// Guessing at a steady rate is usually right at once. Halving bounds the search when it is not.
		span, share := high.ReadAt-low.ReadAt, 0.5
		if step%2 == 0 {
			share = (0.75*float64(most) + 0.5 - float64(count(low))) / float64(count(high)-count(low))
		}
		middle, err := w.store.HeadsAt(ctx, low.ReadAt+min(max(revision.Timestamp(share*float64(span)), 1), span-1))
		if err != nil {
			return nil, err
		}
		if count(middle) > most {
			high = middle
		} else {
			low = middle
		}
	}
	if count(low) <= 0 {
		return high, nil
	}
	return low, nil
}
