package engine

import (
	"context"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
)

// stallLimit is long enough for direct reads to have been tried, and to have failed.
const stallLimit = 10 * time.Second

// Follow passes every change from now on to sink, until Close. It writes nothing.
func (e *Engine) Follow(ctx context.Context, sink feed.Sink, options feed.Options) (err error) {
	e.feed, err = feed.Start(ctx, e.store, sink, options)
	return err
}

// Serve is Follow for a server, which also makes the commits that no client asks
// for. A compaction interval of zero turns compaction off. ctx bounds only the start.
func (e *Engine) Serve(ctx context.Context, sink feed.Sink, options feed.Options, compactionInterval time.Duration) error {
	if err := maintain.PrepareToWrite(ctx, e.store); err != nil {
		return err
	}
	external := &maintain.ExternalWrites{}
	options.OnExternalWrite = external.Report
	e.meter.Sink = sink
	if err := e.Follow(ctx, e.meter, options); err != nil {
		return err
	}
	running, stop := context.WithCancel(context.Background())
	e.stopBackground = stop
	e.background.Go(func() { maintain.Run(running, e.store, compactionInterval, external) })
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
	if rev.CheckNotAfter(e.LastHeads().Revision) != nil {
		// The feed learns of revisions only from the shared read of the heads.
		e.store.RefreshHeads()
	}
	e.feed.Await(rev)
}

// Stalled returns why watchers lack a commit that is known to exist, if they do. It asks Spanner nothing.
func (e *Engine) Stalled() error {
	if err := e.feed.Stalled(stallLimit); err != nil {
		return fmt.Errorf("watches on %s have been %w", e.Database(), err)
	}
	return nil
}

// Silent returns an error if Spanner has stopped answering, so that there may be commits which this process does not know of.
func (e *Engine) Silent() error {
	if silence := e.Now().Sub(e.LastHeads().ReadAt); silence > stallLimit {
		return fmt.Errorf("%s has not answered for %s", e.Database(), silence.Round(time.Second))
	}
	return nil
}
