package kv

import (
	"context"

	"github.com/spannerstore/spannerstore/internal/table"
)

// PageRows bounds each read of a scan that has no limit. Spanner's client holds back
// the rows between two resume tokens, up to 128 MiB, so one long read is not a stream.
const PageRows = 2000

// Each visits all the rows of keys in order, in memory that does not follow their number.
func (s *Snapshot) Each(ctx context.Context, keys table.Range, visit func(table.Row) error) error {
	for {
		var last string
		more, err := s.Scan(ctx, keys, PageRows, func(row table.Row) error {
			last = row.Key
			return visit(row)
		})
		if err != nil || !more {
			return err
		}
		keys = keys.After(last)
	}
}
