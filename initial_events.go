package spannerstore

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Initial events are read a page at a time, so that no read waits for the client.
// A page is held until the client has read it, so pages shrink while many are held.
const leastPageBytes = 256 << 10

func (w *watcher) endsInitialEvents() bool {
	return w.initialEvents && w.opts.SendInitialEvents != nil && w.opts.Predicate.AllowWatchBookmarks
}

func (w *watcher) sendInitialEvents(ctx context.Context, snapshot engine.Snapshot) (err error) {
	pages := snapshot.Pages(w.cursor.keys)
	for more := true; more; {
		if more, err = w.sendPage(ctx, pages); err != nil {
			return err
		}
	}
	if !w.endsInitialEvents() {
		return nil
	}
	return w.sendBookmark(ctx, snapshot.Revision, true)
}

func (w *watcher) sendPage(ctx context.Context, pages *kv.Pager) (more bool, err error) {
	broadcaster, least := w.store.backend.broadcaster, int64(leastPageBytes)
	if w.audience() == history.ForWatchCache {
		// It reads promptly, and every client waits for it.
		least = kv.PageBytes
	}
	reserved := broadcaster.reserve(least, kv.PageBytes)
	started := time.Now()
	page, err := pages.Next(ctx, maxFetch, reserved)
	w.store.record("list", started, err)
	broadcaster.charge(page.Bytes - reserved)
	defer broadcaster.charge(-page.Bytes)
	if err != nil {
		return false, err
	}
	changes := make([]table.Change, len(page.Rows))
	for i, row := range page.Rows {
		changes[i] = table.Change{Key: row.Key, Kind: table.Created, Revision: row.Revision, Value: row.Value}
	}
	return page.More, w.sendChanges(ctx, changes, time.Time{})
}
