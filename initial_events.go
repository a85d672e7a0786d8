package spannerstore

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Initial events are read a page at a time, so that no read waits for the client.
// A page is held until the client has read it, so pages shrink while many are held.
const (
	firstPageRows  = 500
	leastPageBytes = 256 << 10
	mostPageBytes  = 4 << 20
)

func (w *watcher) endsInitialEvents() bool {
	return w.initialEvents && w.opts.SendInitialEvents != nil && w.opts.Predicate.AllowWatchBookmarks
}

func (w *watcher) sendInitialEvents(ctx context.Context, snapshot *kv.Snapshot) (err error) {
	pages := initialPages{watcher: w, snapshot: snapshot, rest: w.cursor.keys}
	for more := true; more; {
		if more, err = pages.sendNext(ctx); err != nil {
			return err
		}
	}
	if !w.endsInitialEvents() {
		return nil
	}
	return w.sendBookmark(ctx, snapshot.Revision, true)
}

type initialPages struct {
	*watcher
	snapshot *kv.Snapshot
	rest     table.Range
	// rowBytes is the mean size in the last page, or zero.
	rowBytes int64
}

func (p *initialPages) sendNext(ctx context.Context) (more bool, err error) {
	broadcaster, least := p.store.backend.broadcaster, int64(leastPageBytes)
	if p.audience() == feed.ForWatchCache {
		// It reads promptly, and every client waits for it.
		least = mostPageBytes
	}
	held := broadcaster.reserve(least, mostPageBytes)
	defer func() { broadcaster.charge(-held) }()
	rows := firstPageRows * held / mostPageBytes
	if p.rowBytes > 0 {
		// Aiming a little under a page spares small objects round trips, and
		// large ones reads that are thrown away.
		rows = min(1+held*7/8/p.rowBytes, maxFetch)
	}

	var page []table.Change
	started, bytes := time.Now(), int64(0)
	more, err = p.snapshot.Scan(ctx, p.rest, int(rows), func(row table.Row) error {
		if bytes >= held {
			return kv.ErrStop
		}
		page = append(page, table.Change{Key: row.Key, Kind: table.Created, Revision: row.Revision, Value: row.Value})
		bytes += page[len(page)-1].Size()
		return nil
	})
	if p.store.record("list", started, err); err != nil || len(page) == 0 {
		return false, err
	}
	broadcaster.charge(bytes - held)
	held, p.rowBytes, p.rest = bytes, bytes/int64(len(page)), p.rest.After(page[len(page)-1].Key)
	return more, p.sendChanges(ctx, page, time.Time{})
}
