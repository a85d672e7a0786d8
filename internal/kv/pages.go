package kv

import (
	"context"
	"iter"
	"math"

	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// assumedRowBytes sizes a scan's first page, before any row has been seen.
	assumedRowBytes = 7 << 10
	// pagesBeforeReadAhead spares a short range the extra read that finding its parts takes.
	pagesBeforeReadAhead = 2
)

// AllRows is the number of rows that a scan with no limit wants.
const AllRows = math.MaxInt64

// Pager reads a range a page at a time, so that no read waits for whoever takes the rows.
// Lists, a watch's initial events, the endpoint's ranges and the commands all read through one.
// It is not safe for concurrent use.
type Pager struct {
	// Rest is the keys after the last page.
	Rest table.Range

	snapshot *Snapshot
	pages    int
	// rowBytes is the mean size in the last page.
	rowBytes int64
	// mayReadAhead is nil unless the caller has allowed that.
	mayReadAhead func() bool
	// ahead is nil while pages are read one by one.
	ahead *readAhead
}

// Page is some rows in key order.
type Page struct {
	Rows  []table.Row
	Bytes int64
	More  bool
}

// meanRowBytes is zero for a page with no rows.
func (p Page) meanRowBytes() int64 { return p.Bytes / max(int64(len(p.Rows)), 1) }

// firstRows returns the page with at most so many rows.
func (p Page) firstRows(most int64) Page {
	for int64(len(p.Rows)) > most {
		last := len(p.Rows) - 1
		p = Page{Rows: p.Rows[:last], Bytes: p.Bytes - p.Rows[last].Size(), More: true}
	}
	return p
}

// Pages returns a pager of keys.
func (s *Snapshot) Pages(keys table.Range) *Pager {
	return &Pager{Rest: keys, snapshot: s, rowBytes: assumedRowBytes}
}

// ReadAheadIf lets the pager use ReadAheadBytes beside its page, until Close. It calls may
// before each page of a range that has proved long, until may has once returned true.
func (p *Pager) ReadAheadIf(may func() bool) { p.mayReadAhead = may }

// ReadAhead is ReadAheadIf for a caller that has no budget to keep.
func (p *Pager) ReadAhead() { p.ReadAheadIf(func() bool { return true }) }

// Next returns some of the wanted rows. Unless there is only one, they have at most mostBytes, which
// must be table.PageBytes if the pager may read ahead. Reads ahead go on under ctx after it has returned.
func (p *Pager) Next(ctx context.Context, wanted, mostBytes int64) (page Page, err error) {
	p.pages++
	long := p.pages > pagesBeforeReadAhead && wanted > rowsFor(partBytes, p.rowBytes)
	if long && p.ahead == nil && p.mayReadAhead != nil && p.mayReadAhead() {
		p.ahead = newReadAhead(ctx, p.snapshot, p.Rest)
	}
	if p.ahead != nil {
		page, err = p.ahead.next(wanted, p.rowBytes)
	} else {
		// Aiming a little under a page spares reads that are thrown away.
		rows := min(rowsFor(mostBytes*7/8, p.rowBytes), wanted)
		page, err = p.snapshot.readPage(ctx, p.Rest, rows, mostBytes)
	}
	if count := len(page.Rows); count > 0 {
		p.Rest = p.Rest.After(page.Rows[count-1].Key)
		p.rowBytes = page.meanRowBytes()
	}
	return page, err
}

// Close ends the reads ahead, and frees their rows. Next then reads the pages one by one.
func (p *Pager) Close() {
	p.mayReadAhead = nil
	if p.ahead != nil {
		p.ahead.stop()
		p.ahead = nil
	}
}

// rowsFor returns how many rows to ask for in a read of about so many bytes.
func rowsFor(bytes, rowBytes int64) int64 { return min(max(bytes/rowBytes, 1), table.PageRows) }

// readPage returns up to so many rows. They have at most mostBytes, unless there is only one.
func (s *Snapshot) readPage(ctx context.Context, keys table.Range, rows, mostBytes int64) (page Page, err error) {
	page.More, err = s.scan(ctx, table.Read{Limit: int(rows)}, keys, func(row table.Row) error {
		if len(page.Rows) > 0 && page.Bytes+row.Size() > mostBytes {
			return errStop
		}
		page.Rows = append(page.Rows, row)
		page.Bytes += row.Size()
		return nil
	})
	return page, err
}

// Rows yields the rows of keys in order, in memory that does not follow their number.
func (s *Snapshot) Rows(ctx context.Context, keys table.Range) iter.Seq2[table.Row, error] {
	return func(yield func(table.Row, error) bool) {
		pages := s.Pages(keys)
		pages.ReadAhead()
		defer pages.Close()
		for more := true; more; {
			page, err := pages.Next(ctx, AllRows, table.PageBytes)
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
func (s *Snapshot) First(ctx context.Context, keys table.Range) (*table.Row, error) {
	page, err := s.readPage(ctx, keys, 1, table.PageBytes)
	if len(page.Rows) == 0 {
		return nil, err
	}
	return &page.Rows[0], err
}
