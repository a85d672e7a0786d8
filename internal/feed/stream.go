package feed

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// maxRewind is how far behind the feed the stream is read again, to miss no external write.
const maxRewind = time.Minute

// streamBackoff paces a stream that fails. Its cap is how soon a server takes
// over a reader that another has left.
var streamBackoff = wait.Backoff{Duration: 500 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 15 * time.Second, Steps: 10}

func (f *Feed) newReader(start revision.Timestamp) *changestream.Reader {
	unpublished := func(at revision.Timestamp) bool { return at >= revision.Revision(f.published.Load()).Timestamp() }
	return changestream.NewReader(f.store.Client(), f.metrics, f.log, start, changestream.Receiver{Wants: unpublished, Streamed: f.streamed})
}

// readStream lasts as long as the feed, whatever the machine's state.
func (f *Feed) readStream(ctx context.Context, start revision.Timestamp) {
	reader, delay := f.newReader(start), streamBackoff.DelayFunc()
	for wasRefused := false; ; {
		started := time.Now()
		err := f.keepReading(ctx, reader)
		if ctx.Err() != nil {
			return
		}
		f.log.Failure(err, "Reading commits directly until the change stream works again")
		// The pauses start short again after a failure of another kind, or after a long time without one.
		refused := errors.Is(err, changestream.ErrRefused)
		if refused != wasRefused || time.Since(started) > streamBackoff.Cap {
			delay, wasRefused = streamBackoff.DelayFunc(), refused
		}
		if !pause.For(ctx, delay()) {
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
			reader = f.newReader(start)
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
		for pause.For(ctx, time.Second) {
			partitions, _ := reader.Progress()
			f.metrics.Partitions.Set(float64(partitions))
		}
	})
	if !f.options.NoStandingQuery {
		return reader.Follow(ctx, f.store.Now)
	}
	for pause.For(ctx, f.options.SweepInterval) {
		if err := reader.ReadUntil(ctx, f.store.LastHeads().ReadAt); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// streamed passes a transaction to the machine.
func (f *Feed) streamed(transaction changestream.Transaction) {
	f.send(func(m *machine) {
		if m.streamed(transaction) {
			f.metrics.StreamedCommits.Inc()
		}
	})
}
