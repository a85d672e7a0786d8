package maintain

import (
	"context"
	"maps"
	"slices"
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
	// latest is the time of the last write reported.
	latest revision.Timestamp
	// written has the time of each key's last external write, until mend takes it.
	written map[string]revision.Timestamp

	// Only mend uses these. They outlast an error.
	mended    revision.Timestamp
	rewritten int
}

// Report notes an external write without blocking.
func (e *ExternalWrites) Report(at revision.Timestamp, keys []string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.latest = max(e.latest, at)
	if e.written == nil {
		e.written = map[string]revision.Timestamp{}
	}
	for _, key := range keys {
		if !table.System.Contains(key) && len(key) <= table.MaxKeyBytes {
			e.written[key] = max(e.written[key], at)
		}
	}
}

// mend handles the writes reported so far.
func (e *ExternalWrites) mend(ctx context.Context, store *kv.Store) error {
	e.mu.Lock()
	latest, written := e.latest, e.written
	e.written = nil
	e.mu.Unlock()
	for keys, rows := slices.Sorted(maps.Keys(written)), firstRewritePage; len(keys) > 0; {
		page := keys[:min(rows, len(keys))]
		bytes, err := e.rewrite(ctx, store, page, written)
		if err != nil {
			// The next round goes on from here.
			for _, key := range keys {
				e.Report(written[key], []string{key})
			}
			return err
		}
		keys = keys[len(page):]
		rows = min(1+len(page)*rewritePageBytes/max(bytes, 1), 2*rows, mostRewritePage)
	}
	if latest == e.mended && e.rewritten == 0 {
		return nil
	}
	heads, err := store.Heads(ctx)
	if err != nil {
		return err
	}
	needsReset := heads.Reset.Timestamp() <= latest
	if needsReset {
		if _, err := Reset(ctx, store, "the table was written without spannerstore"); err != nil {
			return err
		}
	}
	if needsReset || e.rewritten > 0 {
		store.Metrics().ExternalWrites.Inc()
		store.Log().Info("Mended a change that was made to the table without spannerstore", "writtenAt", latest.Time(), "rewritten", e.rewritten)
	}
	e.mended, e.rewritten = latest, 0
	return nil
}

// rewrite gives new revisions to the rows that nobody has written since, and returns the bytes that it read.
func (e *ExternalWrites) rewrite(ctx context.Context, store *kv.Store, keys []string, writtenAt map[string]revision.Timestamp) (bytes int, err error) {
	rows, err := store.RowsAt(ctx, 0, keys, "mend")
	if err != nil {
		return 0, err
	}
	var writes []table.Write
	for _, row := range rows {
		bytes += len(row.Value)
		if row.Revision.Timestamp() > writtenAt[row.Key] || len(row.Value) > table.MaxValueBytes {
			continue
		}
		write := table.Write{Key: row.Key, Expect: row.Revision, Value: row.Value, Replaces: len(row.Value)}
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
