package maintain

import (
	"context"
	"sync"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// A page of rewrites starts small, as the sizes of its rows are unknown.
const (
	firstRewritePage = 8
	mostRewritePage  = 8 * revision.Slots
	rewritePageBytes = 8 << 20
)

// ExternalWrites brings rows that someone changed with SQL back under the
// guarantees. It gives the survivors new revisions, then resets so that clients
// list again. Every server may mend the same write: work already done is not
// repeated. Its zero value has nothing to do.
type ExternalWrites struct {
	mu sync.Mutex
	// latest is the time of the last write reported, and written the rows that mend has yet to take.
	latest  revision.Timestamp
	written []writtenRow

	// Only mend uses these. They outlast an error, so that the next round goes on from there.
	todo            []writtenRow
	mending, mended revision.Timestamp
	rewritten       int
}

type writtenRow struct {
	key string
	at  revision.Timestamp
}

// Report notes an external write without blocking.
func (e *ExternalWrites) Report(at revision.Timestamp, keys []string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.latest = max(e.latest, at)
	for _, key := range keys {
		if !table.System.Contains(key) && len(key) <= table.MaxKeyBytes {
			e.written = append(e.written, writtenRow{key, at})
		}
	}
}

// mend handles the writes reported so far.
func (e *ExternalWrites) mend(ctx context.Context, store *kv.Store) error {
	e.mu.Lock()
	e.mending, e.todo, e.written = e.latest, append(e.todo, e.written...), nil
	e.mu.Unlock()
	for rows := firstRewritePage; len(e.todo) > 0; {
		page := e.todo[:min(rows, len(e.todo))]
		bytes, err := e.rewrite(ctx, store, page)
		if err != nil {
			return err
		}
		e.todo = e.todo[len(page):]
		rows = min(1+len(page)*rewritePageBytes/max(bytes, 1), 2*rows, mostRewritePage)
	}
	e.todo = nil
	if e.mending == e.mended && e.rewritten == 0 {
		return nil
	}
	heads, err := store.Heads(ctx)
	if err != nil {
		return err
	}
	needsReset := heads.Reset.Timestamp() <= e.mending
	if needsReset {
		if _, err := Reset(ctx, store, "the table was written without spannerstore"); err != nil {
			return err
		}
	}
	if needsReset || e.rewritten > 0 {
		store.Metrics().ExternalWrites.Inc()
		store.Log().Info("Mended a change that was made to the table without spannerstore", "writtenAt", e.mending.Time(), "rewritten", e.rewritten)
	}
	e.mended, e.rewritten = e.mending, 0
	return nil
}

// rewrite returns the bytes that it read.
func (e *ExternalWrites) rewrite(ctx context.Context, store *kv.Store, page []writtenRow) (bytes int, err error) {
	var keys []string
	writtenAt := make(map[string]revision.Timestamp, len(page))
	for _, row := range page {
		if writtenAt[row.key] == 0 {
			keys = append(keys, row.key)
		}
		writtenAt[row.key] = max(writtenAt[row.key], row.at)
	}
	rows, err := store.RowsAt(ctx, 0, keys, "mend")
	if err != nil {
		return 0, err
	}
	var writes []kv.Write
	for _, row := range rows {
		bytes += len(row.Value)
		if row.Revision.Timestamp() > writtenAt[row.Key] || len(row.Value) > table.MaxValueBytes {
			continue
		}
		write := kv.Write{Key: row.Key, Expect: row.Revision, Value: row.Value, Replaces: len(row.Value)}
		if row.TTL > 0 {
			write.TTL = max(row.Deadline().Sub(store.Now()), time.Second)
		}
		writes = append(writes, write)
	}
	results, err := store.WriteAll(ctx, writes)
	for _, result := range results {
		if result.Applied {
			e.rewritten++
		}
	}
	return bytes, err
}
