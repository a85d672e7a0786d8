package kv

import (
	"context"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// mostRememberedCounts is the number of paged lists whose place a store remembers.
// Counting the rest of a list for every page would read N² rows in all.
const mostRememberedCounts = 1024

type pagedList struct {
	revision revision.Revision
	end      string
}

// remainder is how many keys a list has from start on.
type remainder struct {
	start string
	count int64
}

// Count returns the number of keys in a range.
func (s *Snapshot) Count(ctx context.Context, keys table.Range) (int64, error) {
	keys = keys.Within(s.bounds).Storable()
	cached, _ := s.store.counts.Get(pagedList{s.Revision, keys.End})
	known, ok := cached.(remainder)
	// A range that starts past its end shares that end with another client's list.
	if !ok || !(table.Range{Start: known.start, End: keys.End}).Contains(keys.Start) {
		return s.count(ctx, keys)
	}
	// Other servers may have served the pages in between.
	passed, err := s.count(ctx, table.Range{Start: known.start, End: keys.Start})
	return known.count - passed, err
}

// RememberCount notes that a range has count keys, for the list's next page.
func (s *Snapshot) RememberCount(keys table.Range, count int64) {
	keys = keys.Within(s.bounds).Storable()
	s.store.counts.Add(pagedList{s.Revision, keys.End}, remainder{keys.Start, count})
}

func (s *Snapshot) count(ctx context.Context, keys table.Range) (int64, error) {
	if s.at == 0 || keys.Empty() {
		return 0, nil
	}
	count, err := s.store.Count(ctx, s.at, keys)
	if err != nil {
		return 0, err
	}
	later := s.laterIn(keys)
	after, err := s.store.RowsAt(ctx, s.at, later, "count")
	if err != nil {
		return 0, err
	}
	before, err := s.store.RowsAt(ctx, s.at-1, later, "count")
	return count - int64(len(after)) + int64(len(before)), err
}
