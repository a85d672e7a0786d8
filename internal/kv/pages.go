package kv

import (
	"context"
	"iter"

	"github.com/spannerstore/spannerstore/internal/table"
)

// assumedRowBytes sizes a scan's first page, before any row has been seen.
const assumedRowBytes = 7 << 10

// Pager reads a range a page at a time, so that no read waits for whoever takes the rows.
type Pager struct {
	// Rest is the keys after the last page.
	Rest table.Range

	snapshot *Snapshot
	// rowBytes is the mean size in the last page.
	rowBytes int64
}

// Page is some rows in key order.
type Page struct {
	Rows  []table.Row
	Bytes int64
	More  bool
}

// Pages returns a pager of keys.
func (s *Snapshot) Pages(keys table.Range) *Pager {
	return &Pager{Rest: keys, snapshot: s, rowBytes: assumedRowBytes}
}

// Next returns up to mostRows rows. It takes no further row once it has mostBytes.
func (p *Pager) Next(ctx context.Context, mostRows, mostBytes int64) (page Page, err error) {
	// Aiming a little under a page spares reads that are thrown away.
	rows := min(1+mostBytes*7/8/p.rowBytes, mostRows)
	page.More, err = p.snapshot.Scan(ctx, p.Rest, int(rows), func(row table.Row) error {
		if page.Bytes >= mostBytes {
			return table.ErrStop
		}
		page.Rows = append(page.Rows, row)
		page.Bytes += row.Size()
		return nil
	})
	if count := len(page.Rows); count > 0 {
		p.Rest = p.Rest.After(page.Rows[count-1].Key)
		p.rowBytes = page.Bytes / int64(count)
	}
	return page, err
}

// Rows yields the rows of keys in order, in memory that does not follow their number.
func (s *Snapshot) Rows(ctx context.Context, keys table.Range) iter.Seq2[table.Row, error] {
	return func(yield func(table.Row, error) bool) {
		for pages, more := s.Pages(keys), true; more; {
			page, err := pages.Next(ctx, table.PageRows, table.PageBytes)
			if err != nil {
				yield(table.Row{}, err)
				return
			}
			for _, row := range page.Rows {
				if !yield(row, nil) {
					return
				}
			}
			more = page.More
		}
	}
}

// All yields every row within the snapshot's bounds.
func (s *Snapshot) All(ctx context.Context) iter.Seq2[table.Row, error] { return s.Rows(ctx, s.bounds) }

// First returns the first row of keys, or nil.
func (s *Snapshot) First(ctx context.Context, keys table.Range) (first *table.Row, err error) {
	_, err = s.Scan(ctx, keys, 1, func(row table.Row) error {
		first = &row
		return nil
	})
	return first, err
}
