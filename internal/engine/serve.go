package engine

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

// stallLimit is long enough for direct reads to have been tried, and to have failed.
const stallLimit = 10 * time.Second

// Follow passes every change from now on to sink, until Close. It writes nothing.
func (e *Engine) Follow(ctx context.Context, sink feed.Sink) (err error) {
	e.feed, err = feed.Start(ctx, e.store, sink, feed.Options{NoStandingQuery: e.emulated})
	return err
}

// ServeOptions configure Serve. The first three are those of feed.Options.
type ServeOptions struct {
	NoStandingQuery bool
	WindowBytes     int64
	OnWindowBytes   func(change int64)
	// CompactionInterval is zero for no compaction.
	CompactionInterval time.Duration
}

// Serve is Follow for a server, which also makes the commits that no client asks for. ctx bounds only the start.
func (e *Engine) Serve(ctx context.Context, sink feed.Sink, options ServeOptions) (err error) {
	if err := e.prepareToWrite(ctx); err != nil {
		return err
	}
	external := &maintain.ExternalWrites{}
	feedOptions := tuning.From(ctx).Feed
	feedOptions.NoStandingQuery = options.NoStandingQuery
	feedOptions.WindowBytes = cmp.Or(feedOptions.WindowBytes, options.WindowBytes)
	feedOptions.OnWindowBytes = options.OnWindowBytes
	feedOptions.OnExternalWrite = external.Report
	e.meter.Sink = sink
	if e.feed, err = feed.Start(ctx, e.store, e.meter, feedOptions); err != nil {
		return err
	}
	e.store.WatchForHungCommits()
	running, stop := context.WithCancel(context.Background())
	e.stopBackground = stop
	e.background.Go(func() { maintain.Run(running, e.store, options.CompactionInterval, external) })
	e.background.Go(func() { e.meter.Count(running, e.store) })
	e.background.Go(func() { e.meter.PublishReports(running, e.store) })
	return nil
}

// Compact raises the floor of every cluster.
func (e *Engine) Compact(ctx context.Context, rev revision.Revision) error {
	return maintain.Compact(ctx, e.store, rev)
}

// Await says that a consistent read waits for watches to reach a revision.
func (e *Engine) Await(rev revision.Revision) {
	if rev.CheckNotAfter(e.store.LastHeads().Revision) != nil {
		// The feed learns of revisions only from the shared read of the heads.
		e.store.RefreshHeads()
	}
	e.feed.Await(rev)
}

// DelayAnswer delays the answer to an update until a watch cache is likely to have its event: the
// cache on this server if cachedHere, and otherwise one on another.
func (e *Engine) DelayAnswer(ctx context.Context, key string, updated revision.Revision, cachedHere bool) {
	kind, need := kubekeys.KindOf(key), feed.Useful
	if kind == kubekeys.Definition {
		// The finalizer of a definition retries 5 ms after its own update. If that meets a conflict, it drops the deletion for minutes.
		need = feed.Essential
	}
	switch {
	case kind == kubekeys.Lease: // No controller waits for a lease's event.
	case e.store.CommitHangs(): // No event will come until that is over.
	case cachedHere:
		e.feed.WaitUntilPublished(ctx, updated, need)
	case kind != kubekeys.Event: // By default, Events have no watch cache.
		e.feed.WaitForOtherServers(ctx, updated, need)
	}
}

// Stalled returns why watchers get nothing though a commit is known to exist, if so. It asks Spanner nothing.
func (e *Engine) Stalled() error {
	if err := e.feed.Stalled(stallLimit); err != nil {
		return fmt.Errorf("watches on %s have been %w", e.Database(), err)
	}
	return nil
}

// Silent returns an error if Spanner has stopped answering, so that there may be commits which this process does not know of.
func (e *Engine) Silent() error {
	if silence := e.store.Silence(); silence > stallLimit {
		return fmt.Errorf("%s has not answered for %s", e.Database(), silence.Round(time.Second))
	}
	return nil
}
