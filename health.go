package spannerstore

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
)

// Ping returns nil if Spanner answers a strong read.
func (b *Backend) Ping(ctx context.Context) error {
	if _, err := b.engine.Heads(ctx); err != nil {
		return fmt.Errorf("reading from %s: %w", b.config.Database, err)
	}
	return nil
}

// Ready returns nil if Spanner answers, watches are not stalled, and no store's
// cluster is dropped or has an unfinished import.
func (b *Backend) Ready(ctx context.Context) error {
	b.mu.Lock()
	clusters := slices.Collect(maps.Values(b.clusters))
	b.mu.Unlock()
	if err := b.engine.Closed(ctx, clusters...); err != nil {
		return fmt.Errorf("reading from %s: %w", b.config.Database, err)
	}
	return b.servable()
}

// servable asks Spanner nothing.
func (b *Backend) servable() error { return cmp.Or(context.Cause(b.running), b.engine.Stalled()) }
