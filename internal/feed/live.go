package feed

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// A following feed reads the heads on a timer only to notice what the stream lost.
	followHeadsInterval = 500 * time.Millisecond
	// A windowed feed has no other way to hear of other servers' commits.
	busyHeadsInterval  = 10 * time.Millisecond
	quietHeadsInterval = 40 * time.Millisecond
	busyFor            = 2 * time.Second

	pruneInterval = time.Second
	retryPause    = 200 * time.Millisecond
	// maxRewind is how far behind the feed a new poller starts, to miss no hand edit.
	maxRewind = time.Minute
)

var errStreamSuspect = errors.New("the change stream keeps missing commits")

// follow runs until live is abandoned, and returns why.
func (f *Feed) follow(live *liveState) error {
	suspect := make(chan struct{}, 1)
	var workers sync.WaitGroup
	workers.Go(func() { f.readStream(live, suspect) })
	if !f.options.DisableRepair {
		workers.Go(func() { f.repairLive(live, suspect) })
	}
	workers.Wait()
	return context.Cause(live.ended)
}

func (f *Feed) pollHeads(ctx context.Context) {
	for sleep(ctx, f.headsInterval()) {
		if !f.headsAreFresh() {
			f.store.RefreshHeads()
		}
		f.metrics.StallSeconds.Set(f.Stalled().Seconds())
	}
}

func (f *Feed) headsInterval() time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case !f.options.Windowed:
		return followHeadsInterval
	case f.live != nil && time.Since(f.live.lastStreamed) < busyFor:
		return busyHeadsInterval
	default:
		return quietHeadsInterval
	}
}

// readStream replaces the poller whenever it fails or is suspect. A new one asks
// Spanner for the partitions afresh.
func (f *Feed) readStream(live *liveState, suspect <-chan struct{}) {
	start := live.startedAt
	for {
		poller := changestream.NewPoller(f.store.Client(), f.metrics, start, func(at revision.Timestamp, data *table.DataRecord) error {
			return f.receive(live, at, data)
		})
		err := f.runPoller(live, poller, suspect)
		if live.ended.Err() != nil {
			return
		}
		klog.ErrorS(err, "Restarting the change-stream poller")
		if !sleep(live.ended, 5*retryPause) {
			return
		}
		_, read := poller.Progress()
		f.mu.Lock()
		// Commits that never arrived lie above what was published.
		published := f.published.Timestamp()
		f.mu.Unlock()
		start = max(live.startedAt, min(read, published), published.Add(-maxRewind))
	}
}

func (f *Feed) runPoller(live *liveState, poller *changestream.Poller, suspect <-chan struct{}) error {
	ctx, cancel := context.WithCancelCause(live.ended)
	var reader sync.WaitGroup
	defer reader.Wait()
	reader.Go(func() {
		if f.options.Windowed {
			cancel(f.readWindows(ctx, live, poller))
		} else {
			cancel(poller.Follow(ctx, f.store.Now))
		}
	})
	ticker := time.NewTicker(pruneInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-suspect:
			cancel(errStreamSuspect)
		case <-ticker.C:
			partitions, read := poller.Progress()
			f.metrics.Partitions.Set(float64(partitions))
			f.mu.Lock()
			live.assembler.Prune(read, f.published.Timestamp())
			f.mu.Unlock()
		}
	}
}

func (f *Feed) receive(live *liveState, at revision.Timestamp, data *table.DataRecord) error {
	f.mu.Lock()
	published := f.published
	f.mu.Unlock()
	wanted := table.Prefix("")
	if at < published.Timestamp() {
		// The sequencer has released this commit, so only an external write's keys matter.
		wanted = table.System
	}
	part, err := changestream.Decode(at, data, wanted)
	if err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	commit, edit := live.assembler.Add(part)
	switch {
	case commit != nil && f.add(live, commit):
		f.metrics.StreamedCommits.Inc()
		live.lastStreamed = time.Now()
		live.streamed++
	case edit != nil && edit.At > live.startedAt:
		f.reportHandEdit(edit.At, edit.Keys)
		if f.options.OnHandEdit == nil || edit.TouchesLanes() {
			live.abandon(errHandEdited)
		}
	case live.assembler.Bytes() > f.options.PendingBytes:
		live.abandon(errOverflow)
	}
	return nil
}

func (f *Feed) reportHandEdit(at revision.Timestamp, keys []string) {
	if f.options.OnHandEdit != nil {
		f.options.OnHandEdit(at, keys)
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
