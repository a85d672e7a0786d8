package spannerstore

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// stallLimit is long enough for direct reads to have been tried, and to have failed.
const stallLimit = 10 * time.Second

var errImporting = errors.New("an import into this key prefix is unfinished: run the same `spannerstore import` again to complete it")

// Ping returns nil if Spanner answers a strong read.
func (b *Backend) Ping(ctx context.Context) error {
	if _, err := b.kv.Heads(ctx); err != nil {
		return fmt.Errorf("reading from %s: %w", b.config.Database, err)
	}
	return nil
}

// Ready returns nil if Spanner answers, watches are not stalled, and no import is
// writing under a store's prefix.
func (b *Backend) Ready(ctx context.Context) error {
	if err := b.Ping(ctx); err != nil {
		return err
	}
	return b.servable()
}

// servable is Ready by what is already known.
func (b *Backend) servable() error {
	if err := context.Cause(b.running); err != nil {
		return err
	}
	if err := b.feed.Stalled(stallLimit); err != nil {
		return fmt.Errorf("watches on %s have been %w", b.config.Database, err)
	}
	state := b.kv.LastHeads()
	b.mu.Lock()
	defer b.mu.Unlock()
	for prefix := range b.prefixes {
		if state.Importing(prefix) {
			return errImporting
		}
	}
	return nil
}
