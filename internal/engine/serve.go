package engine

import (
	"context"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// stallLimit is long enough for direct reads to have been tried, and to have failed.
	stallLimit = 10 * time.Second
	// strayInterval is as often as an idle apiserver writes.
	strayInterval = 10 * time.Second
)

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
	e.serving, e.stopChores = context.WithCancel(context.Background())
	e.chores.Go(func() { maintain.Run(e.serving, e.store, compactionInterval, external) })
	e.chores.Go(func() { e.recordStrays(e.serving) })
	e.chores.Go(func() { e.countAccounts(e.serving) })
	return nil
}

// recordStrays gives records to the clusters of an endpoint without tenants, whose clients never name their prefix.
func (e *Engine) recordStrays(ctx context.Context) {
	for pause.For(ctx, strayInterval) {
		key := e.stray.Swap(nil)
		if key == nil {
			continue
		}
		if err := e.recordClusterAround(ctx, *key); err != nil && ctx.Err() == nil {
			e.Log().Failure(err, "A cluster could not be given its record")
		}
	}
}

func (e *Engine) recordClusterAround(ctx context.Context, key string) error {
	prefix, err := e.landmarkAbove(ctx, 0, key)
	if err != nil || prefix == "" {
		return err
	}
	found, err := e.Inspect(ctx, prefix)
	if err != nil || found.records.above(prefix).anyCluster() {
		return err
	}
	return e.Cluster(prefix).record(ctx, prefix)
}

// Compact raises the floor of every cluster.
func (e *Engine) Compact(ctx context.Context, rev revision.Revision) error {
	return maintain.Compact(ctx, e.store, rev)
}

// Await says that a consistent read waits for watches to reach a revision.
func (e *Engine) Await(rev revision.Revision) {
	if rev > e.LastHeads().Revision {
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
