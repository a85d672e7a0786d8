package usage

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// countPage and countTimeout bound one call of a count.
	countPage    = 10_000
	countTimeout = 5 * time.Minute
	countRetry   = time.Second
)

// Count reads the records, and each account's rows, whenever the feed has not shown all their changes. It ends with ctx.
func (m *Meter) Count(ctx context.Context, store *kv.Store) {
	for ctx.Err() == nil {
		err := m.readRecords(ctx, store)
		if err == nil {
			err = m.countNext(ctx, store)
		}
		if err != nil && ctx.Err() == nil {
			store.Log().Failure(err, "The usage of the tenants could not be counted, and will be tried again")
			pause.For(ctx, countRetry)
		}
	}
}

func (m *Meter) readRecords(ctx context.Context, store *kv.Store) error {
	m.mu.Lock()
	due := m.recordsDue && m.defaults != nil
	m.recordsDue = false
	m.mu.Unlock()
	if !due {
		return nil
	}
	rows, err := TenantRows(ctx, store)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.recordsDue = m.recordsDue || err != nil
	for _, row := range rows {
		m.noteRow(row)
	}
	return err
}

// TenantRows reads every record, and then every stored report, in order.
func TenantRows(ctx context.Context, store *kv.Store) (rows []table.Row, err error) {
	now, err := store.Latest(ctx)
	if err != nil {
		return nil, err
	}
	for _, kind := range []string{table.RecordPrefix, table.UsagePrefix} {
		for row, err := range now.Rows(ctx, table.Prefix(kind)) {
			if err != nil {
				return nil, err
			}
			rows = append(rows, row)
		}
	}
	return rows, nil
}

// countNext counts one account, or waits until there may be one to count.
func (m *Meter) countNext(ctx context.Context, store *kv.Store) error {
	a, at := m.beginCount()
	if a == nil {
		select {
		case <-m.countWanted:
		case <-ctx.Done():
		}
		return nil
	}
	rows, err := countRows(ctx, store, at, a.prefix)
	if err != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		a.countDue = true
		return err
	}
	a.endCount(rows)
	return nil
}

// beginCount returns an account that is due, if there is one, and the time at which to count its rows.
func (m *Meter) beginCount() (*meteredAccount, revision.Timestamp) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, a := range m.accounts {
		if a.countDue {
			a.countDue = false
			a.beginCount(m.applied.Timestamp())
			return a, m.applied.Timestamp()
		}
	}
	return nil, 0
}

// countRows takes zero for the time of a database that has never had an object.
func countRows(ctx context.Context, store *kv.Store, at revision.Timestamp, prefix string) (*tally, error) {
	rows, rest := newTally(prefix), table.Prefix(prefix)
	for seen := countPage; seen == countPage && at != 0; {
		seen = 0
		bounded, cancel := context.WithTimeout(ctx, countTimeout)
		err := store.Client().Sizes(bounded, at, rest, countPage, func(key string, valueBytes int) {
			rows.change(key, absent, valueBytes)
			rest = rest.After(key)
			seen++
		})
		cancel()
		if err != nil {
			return nil, err
		}
	}
	return rows, nil
}
