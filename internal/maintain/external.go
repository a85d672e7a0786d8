package maintain

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Mender brings rows that someone changed with SQL back under the guarantees. It
// gives the survivors new revisions, then resets so that clients list again.
// Every server may mend the same edit: work already done is not repeated.
type Mender struct {
	store *kv.Store

	mu sync.Mutex
	// latest is the time of the last edit not yet mended, or zero.
	latest revision.Timestamp
	keys   map[string]revision.Timestamp
}

// NewMender returns a mender with nothing to do.
func NewMender(store *kv.Store) *Mender {
	return &Mender{store: store, keys: map[string]revision.Timestamp{}}
}

// Report notes an edit without blocking.
func (m *Mender) Report(at revision.Timestamp, keys []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.latest = max(m.latest, at)
	for _, key := range keys {
		if !table.System.Contains(key) {
			m.keys[key] = max(m.keys[key], at)
		}
	}
}

// Mend handles the edits reported so far. After an error they are still to do.
func (m *Mender) Mend(ctx context.Context) error {
	m.mu.Lock()
	latest, edited := m.latest, m.keys
	if latest != 0 {
		m.latest, m.keys = 0, map[string]revision.Timestamp{}
	}
	m.mu.Unlock()
	if latest == 0 {
		return nil
	}
	err := m.mend(ctx, latest, edited)
	if err != nil {
		m.Report(latest, slices.Collect(maps.Keys(edited)))
	}
	return err
}

func (m *Mender) mend(ctx context.Context, latest revision.Timestamp, edited map[string]revision.Timestamp) error {
	rewritten := 0
	for keys := range slices.Chunk(slices.Sorted(maps.Keys(edited)), revision.Slots) {
		rows, err := m.store.RowsAt(ctx, 0, keys, "mend")
		if err != nil {
			return err
		}
		var writes []kv.Write
		for _, row := range rows {
			if row.Revision.Timestamp() > edited[row.Key] || len(row.Key) > table.MaxKeyBytes || len(row.Value) > table.MaxValueBytes {
				continue
			}
			write := kv.Write{Key: row.Key, Expect: row.Revision, Value: row.Value}
			if row.TTL > 0 {
				write.TTL = max(row.Deadline().Sub(m.store.Now()), time.Second)
			}
			writes = append(writes, write)
		}
		if _, err := m.store.WriteAll(ctx, writes); err != nil {
			return err
		}
		rewritten += len(writes)
	}
	state, err := m.store.Heads(ctx)
	if err != nil {
		return err
	}
	needsReset := state.Reset.Timestamp() <= latest
	if needsReset {
		if _, err := Reset(ctx, m.store, "the table was edited by hand"); err != nil {
			return err
		}
	}
	if needsReset || rewritten > 0 {
		m.store.Metrics().ExternalWrites.Inc()
		klog.InfoS("Mended a change that was made to the table without spannerstore",
			"database", m.store.Database(), "editedAt", latest.Time(), "keys", len(edited), "rewritten", rewritten)
	}
	return nil
}
