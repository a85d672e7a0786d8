package kv

import (
	"cmp"
	"context"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Get returns the current row of key, or nil.
func (s *Store) Get(ctx context.Context, key string) (*table.Row, error) {
	if len(key) > table.MaxKeyBytes {
		return nil, nil
	}
	var found *table.Row
	err := s.readStreamed(ctx, table.Read{Keys: []string{key}, Tag: "get"}, func(row table.Row) error {
		found = &row
		return nil
	})
	return found, err
}

// Count returns the number of keys in a range at a timestamp, or with zero now.
func (s *Store) Count(ctx context.Context, at revision.Timestamp, keys table.Range) (count int64, err error) {
	err = resend(ctx, rpcTimeout, func(ctx context.Context, _ func() func()) (err error) {
		count, err = s.client.Count(ctx, at, keys)
		return err
	})
	return count, err
}

// RowsAt returns those of keys that exist at a timestamp, or with zero now, in order.
func (s *Store) RowsAt(ctx context.Context, at revision.Timestamp, keys []string, tag string) ([]table.Row, error) {
	if len(keys) == 0 {
		return nil, nil
	}
	found, err := s.readHedged(ctx, &s.paces.rows, table.Read{At: at, Keys: keys, Tag: tag})
	return found.rows, err
}

// Expiring returns up to limit rows that may be past their deadline, without their
// values, and the time that it read at. It passes over deadlines well before from.
func (s *Store) Expiring(ctx context.Context, from revision.Timestamp, limit int) ([]table.Row, revision.Timestamp, error) {
	found, err := hedge(ctx, &s.paces.expiry, func(ctx context.Context, _ func()) (found rowsRead, err error) {
		found.rows, found.at, err = s.client.ExpiringBetween(ctx, from, s.Now(), limit)
		return found, err
	})
	return found.rows, found.at, err
}

// ExpiredBy is Expiring from the start of the index, which means passing every
// entry that Spanner has deleted but not yet removed. It runs at low priority.
func (s *Store) ExpiredBy(ctx context.Context, by revision.Timestamp, limit int) (rows []table.Row, at revision.Timestamp, err error) {
	err = resend(table.AtLowPriority(ctx), rpcTimeout, func(ctx context.Context, _ func() func()) (err error) {
		rows, at, err = s.client.ExpiringBetween(ctx, 0, by, limit)
		return err
	})
	return rows, at, err
}

// readStreamed visits rows as they arrive. After a silence it goes on from the
// last, so a read of several rows needs a timestamp.
func (s *Store) readStreamed(ctx context.Context, read table.Read, visit func(table.Row) error) error {
	last, started := "", false
	var visitErr error
	err := resend(ctx, mostPatience, func(ctx context.Context, busy func() func()) error {
		_, err := s.client.Read(ctx, read, func(row table.Row) error {
			if started && row.Key <= last {
				return nil
			}
			defer busy()()
			started, last, visitErr = true, row.Key, visit(row)
			return visitErr
		})
		if visitErr != nil {
			return nil
		}
		return err
	})
	return cmp.Or(visitErr, err)
}

type rowsRead struct {
	rows []table.Row
	at   revision.Timestamp
}

// readHedged is for reads that unrelated work waits for.
func (s *Store) readHedged(ctx context.Context, p *pace, read table.Read) (rowsRead, error) {
	return hedge(ctx, p, func(ctx context.Context, heard func()) (found rowsRead, err error) {
		found.at, err = s.client.Read(ctx, read, func(row table.Row) error {
			heard()
			found.rows = append(found.rows, row)
			return nil
		})
		return found, err
	})
}

func byKey(rows []table.Row) map[string]*table.Row {
	index := make(map[string]*table.Row, len(rows))
	for i := range rows {
		index[rows[i].Key] = &rows[i]
	}
	return index
}
