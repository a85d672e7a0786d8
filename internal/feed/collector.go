package feed

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// maxRewind is how far behind the feed the stream is read again, to miss no external write.
const maxRewind = time.Minute

// streamBackoff paces a stream that fails. Its cap is how soon a server takes
// over a reader that another has left.
var streamBackoff = wait.Backoff{Duration: 500 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 15 * time.Second, Steps: 10}

// The collector is the two ways to get whole commits: newReader, and the store's
// Fetch. This file runs them for the machine, and window.go for a stretch of the past.

func (f *Feed) newReader(start revision.Timestamp, receiver changestream.Receiver) *changestream.Reader {
	return changestream.NewReader(f.store.Client(), f.metrics, f.log, start, receiver)
}

// readStream lasts as long as the feed, whatever the machine's state.
func (f *Feed) readStream(ctx context.Context, start revision.Timestamp) {
	reader, pause := f.newReader(start, streamEvents{f}), streamBackoff.DelayFunc()
	for wasRefused := false; ; {
		started := time.Now()
		err := f.keepReading(ctx, reader)
		if ctx.Err() != nil {
			return
		}
		f.log.Failure(err, "Reading commits directly until the change stream works again")
		// A failure of another kind has another remedy, which should not inherit a long pause.
		refused := errors.Is(err, changestream.ErrRefused)
		if refused != wasRefused || time.Since(started) > streamBackoff.Cap {
			pause, wasRefused = streamBackoff.DelayFunc(), refused
		}
		if !sleep(ctx, pause()) {
			return
		}
		_, read := reader.Progress()
		earliest := revision.Revision(f.published.Load()).Timestamp().Add(-maxRewind)
		if errors.Is(err, table.ErrPartitionGone) && read == start {
			// The stream itself may be younger than that.
			earliest = f.store.LastHeads().ReadAt
		}
		if read < earliest || !refused {
			start = max(read, earliest, start)
			reader = f.newReader(start, streamEvents{f})
		}
	}
}

// keepReading follows or sweeps the stream until an error.
func (f *Feed) keepReading(ctx context.Context, reader *changestream.Reader) error {
	defer f.metrics.Partitions.Set(0)
	ctx, cancel := context.WithCancel(ctx)
	var gauge wait.Group
	defer gauge.Wait()
	defer cancel()
	gauge.Start(func() {
		for sleep(ctx, time.Second) {
			partitions, _ := reader.Progress()
			f.metrics.Partitions.Set(float64(partitions))
		}
	})
	if !f.options.NoStandingQuery {
		return reader.Follow(ctx, f.store.Now)
	}
	for sleep(ctx, f.options.SweepInterval) {
		if err := reader.ReadUntil(ctx, f.store.LastHeads().ReadAt); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// streamEvents is the changestream.Receiver that passes transactions to the machine.
type streamEvents struct{ feed *Feed }

// Wants spares the decoding of commits that have been published.
func (s streamEvents) Wants(at revision.Timestamp) bool {
	return at >= revision.Revision(s.feed.published.Load()).Timestamp()
}

func (streamEvents) Downloaded(revision.Timestamp, int64) {}

func (s streamEvents) Streamed(transaction changestream.Transaction) {
	s.feed.send(func(m *machine) {
		if m.streamed(transaction) {
			s.feed.metrics.StreamedCommits.Inc()
		}
	})
}

// reads runs the fetches and windows that the machine asks for. Only the loop uses it.
type reads struct {
	feed    *Feed
	running context.Context
	// current is nil until the first read after a cancel.
	current context.Context
	stop    context.CancelFunc
	// size belongs to the one window in flight.
	size windowSize
}

func (r *reads) start(read func(context.Context)) {
	if r.current == nil {
		r.current, r.stop = context.WithCancel(r.running)
	}
	ctx := r.current
	r.feed.workers.Go(func() { read(ctx) })
}

func (r *reads) cancel() {
	if r.current != nil {
		r.stop()
		r.current = nil
	}
}

func (r *reads) fetch(asked fetch) {
	f := r.feed
	r.start(func(ctx context.Context) {
		err := f.store.Fetch(ctx, asked.gap, func(commit *table.Commit) {
			f.send(func(m *machine) {
				if m.fetched(commit) {
					f.countFetched(asked.repair)
				}
			})
		})
		f.send(func(m *machine) { m.fetchEnded(asked.gap, err) })
	})
}

func (r *reads) window(asked readWindow) {
	r.start(func(ctx context.Context) {
		read, err := r.feed.readWindow(ctx, asked.from, asked.to, &r.size)
		r.feed.send(func(m *machine) { m.windowRead(read, err) })
	})
}

func (f *Feed) countFetched(repair bool) {
	if f.metrics.FetchedCommits.Inc(); repair {
		f.metrics.Repairs.Inc()
	}
}

// sleep reports whether ctx outlived d.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
