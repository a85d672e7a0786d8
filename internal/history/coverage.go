package history

import (
	"context"
	"errors"
	"math"
	"slices"
	"sort"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// coverage is which commits of a period have been seen. It proves by the lanes' sequence
// numbers that none is missing, and fills the gaps. It keeps no commit, so its memory
// follows the number of gaps.
type coverage struct {
	mu sync.Mutex
	// seen counts the commits before the period and after it too.
	// Invariant: each lane's runs are in order, with a gap between any two.
	seen [revision.Lanes][]run
	// startUnknown lanes begin with the earliest commit that is added.
	startUnknown [revision.Lanes]bool
}

// run is consecutive commits of one lane.
type run struct {
	first, last int64
	firstAt     revision.Timestamp
}

// newCoverage is for the commits after start and up to end.
func newCoverage(start, end *table.Lanes) *coverage {
	c := &coverage{}
	for lane, head := range end {
		c.join(lane, run{last: start[lane].Sequence})
		c.join(lane, run{first: head.Sequence + 1, last: math.MaxInt64, firstAt: head.Revision.Timestamp() + 1})
	}
	return c
}

// newCoverageSince is for a period whose first heads can no longer be read.
func newCoverageSince(first revision.Timestamp, end *table.Lanes) *coverage {
	var start table.Lanes
	var unknown [revision.Lanes]bool
	for lane, head := range end {
		if head.Revision.Timestamp() < first {
			start[lane] = head
		} else {
			unknown[lane] = true
		}
	}
	c := newCoverage(&start, end)
	c.startUnknown = unknown
	return c
}

// add reports whether commit was new.
func (c *coverage) add(commit *table.Commit) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	lane := commit.Lane
	if c.startUnknown[lane] {
		c.startUnknown[lane] = false
		c.seen[lane] = c.seen[lane][1:]
	}
	return c.join(lane, run{commit.Sequence, commit.Sequence, commit.At})
}

// join adds a run, unless it overlaps one that is there.
func (c *coverage) join(lane int, added run) bool {
	runs := c.seen[lane]
	from := sort.Search(len(runs), func(i int) bool { return runs[i].last >= added.first })
	to := from
	if to < len(runs) && runs[to].first <= added.last {
		return false
	}
	if to < len(runs) && runs[to].first-1 == added.last {
		added.last = runs[to].last
		to++
	}
	if from > 0 && runs[from-1].last+1 == added.first {
		from--
		added.first, added.firstAt = runs[from].first, runs[from].firstAt
	}
	c.seen[lane] = slices.Replace(runs, from, to, added)
	return true
}

func (c *coverage) complete() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return !slices.ContainsFunc(c.seen[:], func(runs []run) bool { return len(runs) > 1 })
}

func (c *coverage) gaps() (gaps []table.Run) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for lane, runs := range c.seen {
		for i, next := range runs[1:] {
			gaps = append(gaps, table.Run{Lane: lane, First: runs[i].last + 1, Last: next.first - 1, At: next.firstAt - 1})
		}
	}
	return gaps
}

// fill reads the gaps directly, and goes on after errors for as long as it gets
// further. visit must add each commit. Its calls are concurrent.
func (c *coverage) fill(ctx context.Context, store *kv.Store, visit func(*table.Commit)) error {
	for {
		gaps := c.gaps()
		var reads errgroup.Group
		reads.SetLimit(revision.Lanes)
		for _, gap := range gaps {
			reads.Go(func() error { return store.ReadDirectly(ctx, gap, visit) })
		}
		err := reads.Wait()
		if ctx.Err() != nil || errors.Is(err, table.ErrHistoryGone) || errors.Is(err, table.ErrBadLane) || slices.Equal(gaps, c.gaps()) {
			return err
		}
	}
}
