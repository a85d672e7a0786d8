package kv

import (
	"context"

	"github.com/spannerstore/spannerstore/internal/table"
)

// eachPageRows bounds one read of Each. Spanner's client holds back the rows
// between two resume tokens, up to 128 MiB, so one long read is not a stream.
const eachPageRows = 2000

// Each visits all the rows of keys in order, in memory that does not follow their number.
func (s *Snapshot) Each(ctx context.Context, keys table.Range, visit func(table.Row) error) error {
	for {
		var last string
		more, err := s.Scan(ctx, keys, eachPageRows, func(row table.Row) error {
			last = row.Key
			return visit(row)
		})
		if err != nil || !more {
			return err
		}
		keys = keys.After(last)
	}
}
