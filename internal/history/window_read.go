package history

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// streamSilence is how long a window's stream may bring nothing before direct reads join in.
const streamSilence = 250 * time.Millisecond

// ErrExternalWrite says that history cannot be trusted after an external write.
var ErrExternalWrite = errors.New("the table was written without spannerstore")

var (
	errWindowTimeout = errors.New("a window of history took too long")
	errNoGaps        = errors.New("the window has no gaps")
)

// overflowError gives up on a window that is too large.
type overflowError struct{ fitsUntil revision.Timestamp }

func (*overflowError) Error() string { return "a window of history is too large" }

// windowRead is one try at a window.
type windowRead struct {
	options  *Options
	coverage *coverage
	// end stops all reading, and says why.
	end     context.CancelCauseFunc
	silence *time.Timer

	mu      sync.Mutex
	commits []*table.Commit
	// downloaded has the bytes at each timestamp, whole commits or not.
	downloaded map[revision.Timestamp]int64
	bytes      int64
	earliest   revision.Timestamp
}

// windowBetween reads the commits after start and up to end. It ends as soon as it
// has them all, whatever idle partitions have yet to say.
func (w *Windows) windowBetween(ctx context.Context, start, end *kv.Heads) (*Window, error) {
	read := &Window{From: start.ReadAt.Last(), Through: end.ReadAt.Last()}
	if err := end.Lanes.Follow(&start.Lanes); err != nil || start.Lanes == end.Lanes {
		return read, err
	}
	w.store.Metrics().Replays.Inc()
	if divisible(start, end) {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, windowTimeout, errWindowTimeout)
		defer cancel()
	}
	r := &windowRead{
		options: &w.options, coverage: newCoverage(&start.Lanes, &end.Lanes), silence: time.NewTimer(streamSilence),
		downloaded: map[revision.Timestamp]int64{}, earliest: end.ReadAt,
	}
	defer r.silence.Stop()
	ctx, r.end = context.WithCancelCause(ctx)

	streamEnded := make(chan struct{})
	go func() {
		defer close(streamEnded)
		// Direct reads make up for any failure.
		_ = newReader(w.store, start.ReadAt+1, changestream.Receiver{Streamed: r.streamed, Downloaded: r.count}).ReadUntil(ctx, end.ReadAt)
	}()
	select {
	case <-streamEnded:
	case <-r.silence.C:
	}
	if ctx.Err() == nil {
		r.end(r.coverage.fill(ctx, w.store, r.rebuilt))
	}
	<-streamEnded
	if cause := context.Cause(ctx); !errors.Is(cause, errNoGaps) {
		return nil, cause
	}
	table.SortCommits(r.commits)
	read.Changes = table.ChangesOf(r.commits)
	for _, commit := range r.commits {
		read.bytes += commit.Size()
	}
	return read, nil
}

func newReader(store *kv.Store, start revision.Timestamp, receiver changestream.Receiver) *changestream.Reader {
	return changestream.NewReader(store.Client(), store.Metrics(), store.Log(), start, receiver)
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

func (r *windowRead) add(commit *table.Commit) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.coverage.add(commit) {
		return false
	}
	r.commits = append(r.commits, commit)
	if r.coverage.complete() {
		r.end(errNoGaps)
	}
	return true
}

func (r *windowRead) rebuilt(commit *table.Commit) {
	if r.add(commit) {
		r.options.OnRebuilt()
	}
	r.count(commit.At, commit.Size())
}

// count leaves the earliest commit out, or a large one could not be crossed.
func (r *windowRead) count(at revision.Timestamp, bytes int64) {
	r.silence.Reset(streamSilence)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.downloaded[at] += bytes
	r.bytes += bytes
	r.earliest = min(r.earliest, at)
	if r.bytes-r.downloaded[r.earliest] <= r.options.Bytes {
		return
	}
	overflow, fitting := &overflowError{r.earliest}, int64(0)
	for _, later := range slices.Sorted(maps.Keys(r.downloaded))[1:] {
		fitting += r.downloaded[later]
		if fitting > r.options.Bytes/2 {
			break
		}
		overflow.fitsUntil = later
	}
	r.end(overflow)
}

func (r *windowRead) streamed(transaction changestream.Transaction) {
	if transaction.Commit != nil {
		r.add(transaction.Commit)
	}
	if transaction.External != nil {
		r.options.OnExternalWrite(transaction)
	}
	if transaction.TouchesLanes() {
		r.end(ErrExternalWrite)
	}
}
