package feed

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// windowStreamPatience is how long a window's stream may bring nothing before direct reads join in.
const windowStreamPatience = 250 * time.Millisecond

var (
	errWindowTimeout = errors.New("a window of history took too long")
	errNoGaps        = errors.New("the window has no gaps")
)

// overflowError gives up on a window that is too large.
type overflowError struct{ fitsUntil revision.Timestamp }

func (*overflowError) Error() string { return "a window of history is too large" }

// gathering collects the commits between two reads of the heads.
type gathering struct {
	feed *Feed
	// end stops all reading, and says why.
	end     context.CancelCauseFunc
	silence *time.Timer

	mu        sync.Mutex
	sequencer *sequencer
	// downloaded has the bytes at each timestamp, whole commits or not.
	downloaded map[revision.Timestamp]int64
	bytes      int64
	earliest   revision.Timestamp
}

// gather returns the commits after start and up to end, in order. It ends as soon
// as it has them all, whatever idle partitions have yet to say.
func (f *Feed) gather(ctx context.Context, start, end *kv.Heads) ([]*table.Commit, error) {
	g := &gathering{feed: f, sequencer: newSequencer(start.Lanes), downloaded: map[revision.Timestamp]int64{}, earliest: end.ReadAt}
	if err := g.sequencer.addHeads(end.ReadAt, end.Lanes); err != nil || start.Lanes == end.Lanes {
		return nil, err
	}
	f.metrics.Replays.Inc()
	if divisible(start, end) {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, windowTimeout, errWindowTimeout)
		defer cancel()
	}
	ctx, g.end = context.WithCancelCause(ctx)
	g.silence = time.NewTimer(g.patience())
	defer g.silence.Stop()

	var stream sync.WaitGroup
	streamEnded := make(chan struct{})
	stream.Go(func() {
		defer close(streamEnded)
		g.readStream(ctx, start.ReadAt+1, end.ReadAt)
	})
	select {
	case <-streamEnded:
	case <-g.silence.C:
	}
	g.end(g.fetchGaps(ctx))
	stream.Wait()
	if cause := context.Cause(ctx); !errors.Is(cause, errNoGaps) {
		return nil, cause
	}
	return g.sequencer.release(), nil
}

// divisible reports whether the commits between two reads have more than one timestamp.
func divisible(start, end *kv.Heads) bool {
	last := end.Lanes.LastChange().Timestamp()
	for lane, head := range end.Lanes {
		if commits := head.Sequence - start.Lanes[lane].Sequence; commits > 1 || commits == 1 && head.Revision.Timestamp() != last {
			return true
		}
	}
	return false
}

func (g *gathering) patience() time.Duration {
	return max(windowStreamPatience, g.feed.options.HeadStart)
}

// readStream leaves failures to direct reads, unless those are held back.
func (g *gathering) readStream(ctx context.Context, first, last revision.Timestamp) {
	for reader := g.feed.newReader(first, g); ; {
		err := reader.ReadUntil(ctx, last)
		if g.feed.options.HeadStart == 0 || !sleep(ctx, retryPause) {
			return
		}
		if err != nil && !errors.Is(err, changestream.ErrRefused) {
			g.end(err)
		}
	}
}

// fetchGaps goes on after errors for as long as it gets further.
func (g *gathering) fetchGaps(ctx context.Context) (err error) {
	for before := int64(-1); ctx.Err() == nil && !errors.Is(err, table.ErrHistoryGone) && !errors.Is(err, table.ErrBadLane); {
		g.mu.Lock()
		gaps, held := g.sequencer.gaps(), g.sequencer.bytes
		g.mu.Unlock()
		if held == before {
			break
		}
		before = held
		var fetches errgroup.Group
		fetches.SetLimit(revision.Lanes)
		for _, gap := range gaps {
			fetches.Go(func() error {
				return g.feed.store.Fetch(ctx, gap, func(commit *table.Commit) {
					if g.add(commit) {
						g.feed.countFetched(!g.feed.options.NoStandingQuery)
					}
					g.Downloaded(commit.At, commit.Size())
				})
			})
		}
		err = fetches.Wait()
	}
	return err
}

func (g *gathering) add(commit *table.Commit) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	added := g.sequencer.addCommit(commit)
	if g.sequencer.holds(&g.sequencer.newest) {
		g.end(errNoGaps)
	}
	return added
}

// Wants implements changestream.Receiver.
func (*gathering) Wants(revision.Timestamp) bool { return true }

// Downloaded implements changestream.Receiver. The earliest commit is free, or a large one could not be crossed.
func (g *gathering) Downloaded(at revision.Timestamp, bytes int64) {
	g.silence.Reset(g.patience())
	g.mu.Lock()
	defer g.mu.Unlock()
	g.downloaded[at] += bytes
	g.bytes, g.earliest = g.bytes+bytes, min(g.earliest, at)
	limit := g.feed.options.WindowBytes
	if g.bytes-g.downloaded[g.earliest] <= limit {
		return
	}
	overflow, fitting := &overflowError{g.earliest}, int64(0)
	for _, later := range slices.Sorted(maps.Keys(g.downloaded))[1:] {
		if fitting += g.downloaded[later]; fitting > limit/2 {
			break
		}
		overflow.fitsUntil = later
	}
	g.end(overflow)
}

// Streamed implements changestream.Receiver.
func (g *gathering) Streamed(transaction changestream.Transaction) {
	if transaction.Commit != nil {
		g.add(transaction.Commit)
	} else if transaction.External != nil {
		streamEvents{g.feed}.Streamed(transaction)
		if transaction.TouchesLanes() {
			g.end(errExternalWrite)
		}
	}
}
