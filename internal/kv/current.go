package kv

import (
	"context"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// GetWithRevision returns the current row of key, or nil, and the current revision.
// Reading the lanes with the row takes one round trip, where a snapshot takes two.
func (s *Store) GetWithRevision(ctx context.Context, key string) (*table.Row, revision.Revision, error) {
	keys := append(make([]string, 0, revision.Lanes+3), table.OriginKey, table.ResetKey)
	for lane := range revision.Lanes {
		keys = append(keys, table.LaneKey(lane))
	}
	if len(key) <= table.MaxKeyBytes {
		keys = append(keys, key)
	}
	rows, err := s.RowsAt(ctx, 0, keys, "get")
	if err != nil {
		return nil, 0, err
	}
	var found *table.Row
	var heads Heads
	for i := range rows {
		if rows[i].Key == key {
			found = &rows[i]
		} else {
			heads.add(rows[i])
		}
	}
	if heads.Revision != 0 && heads.Revision == heads.Earliest() {
		return found, 1, nil
	}
	return found, heads.Revision, nil
}
