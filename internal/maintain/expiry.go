package maintain

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spannerstore/spannerstore/internal/fair"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	expiryPage = 500
	// neglectedAfter is longer than a server at work leaves an object.
	neglectedAfter = interval * 5 / 4
	// hintMargin is more than a row's place in the index precedes its deadline, as a commit is given up sooner.
	hintMargin = 15 * time.Second
	// floodLookBack covers the time that a server takes to step in, and floodMargin the usual lead of a row's place in the index.
	floodLookBack = 3 * time.Second
	floodMargin   = time.Second
	// sweepInterval is how often the whole index is read, for whatever the polls have passed.
	sweepInterval = time.Hour
)

// reaper deletes objects whose TTL has run out. Spanner's own row deletion can
// lag by days, and would bypass the lanes.
//
// Any number of servers may reap: each delete names the revision that expired, so
// one of them wins, and a renewed object survives. To spare the losers their
// transactions, a server stands by until it sees nobody at work, and again when it loses.
type reaper struct {
	store *kv.Store
	// atWork is false while it stands by.
	atWork bool
	// clearUntil is a time before which it knows of nothing left to delete.
	clearUntil revision.Timestamp
	backlog    int
	// firstDue is what a server at work would have deleted first, at a look while standing by.
	// It is kept until it is gone, so that younger objects cannot start the wait again.
	firstDue table.Row
	// readPastPage is when it last read past a full page.
	readPastPage revision.Timestamp
}

// poll reaps from where the last polls left nothing behind. Deleted entries stay
// in the index for days, and reading from its start would pass them all.
func (r *reaper) poll(ctx context.Context) error {
	r.clearUntil = cmp.Or(r.clearUntil, r.store.Now())
	return r.reap(ctx, func() ([]table.Row, revision.Timestamp, error) {
		rows, now, err := r.store.Expiring(ctx, r.clearUntil.Add(-hintMargin), expiryPage)
		if err == nil && len(rows) < expiryPage {
			r.clearUntil = now
			for _, row := range rows {
				r.clearUntil = min(r.clearUntil, row.Deadline())
			}
		}
		return rows, now, err
	})
}

// sweep reaps what is too old for the polls: first what expired while no server ran.
func (r *reaper) sweep(ctx context.Context) error {
	if r.store.Now().Sub(r.clearUntil) < sweepInterval {
		return nil
	}
	return r.reap(ctx, func() ([]table.Row, revision.Timestamp, error) {
		// This overlaps the start of the polls' range.
		rows, now, err := r.store.ExpiredBy(ctx, r.store.Now().Add(-hintMargin/2), expiryPage)
		if err == nil && !slices.ContainsFunc(rows, func(row table.Row) bool { return isDue(row, now) }) {
			r.clearUntil = now
		}
		return rows, now, err
	})
}

// isDue does not trust the index, which has only a hint. Both these times are Spanner's.
func isDue(row table.Row, now revision.Timestamp) bool { return row.TTL > 0 && row.Deadline() <= now }

// reap deletes all that read finds due, unless another server is doing so.
func (r *reaper) reap(ctx context.Context, read func() ([]table.Row, revision.Timestamp, error)) error {
	for {
		rows, now, err := read()
		if err != nil {
			return err
		}
		more := len(rows) == expiryPage
		due := slices.DeleteFunc(rows, func(row table.Row) bool { return !isDue(row, now) })
		r.noteBacklog(len(due))
		if len(due) == 0 {
			return nil
		}
		if !r.atWork {
			if neglected, err := r.neglected(ctx, due, more, now); err != nil || !neglected {
				return err
			}
			// Several servers may step in at once. One delete settles which goes on, so the others do not lose a whole page.
			due = due[:1]
			more = true
		} else if more {
			if due, err = r.withOthers(ctx, due, now); err != nil {
				return err
			}
		}
		// One tenant's large objects must not put off the next look. Deletes that have not had their turn are withdrawn.
		round, cancel := context.WithTimeout(ctx, interval)
		err = r.delete(round, due)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
			continue
		}
		if err != nil || !r.atWork || !more {
			return err
		}
	}
}

// withOthers adds to a full page, which one tenant's flood may have filled, a page of what
// has lately fallen due. The tenants take turns for the places in that.
func (r *reaper) withOthers(ctx context.Context, page []table.Row, now revision.Timestamp) ([]table.Row, error) {
	if now.Sub(r.readPastPage) < interval {
		return page, nil
	}
	from := max(r.readPastPage, now.Add(-floodLookBack)).Add(-floodMargin)
	rows, at, err := r.store.ExpiringOfEach(ctx, from, expiryPage)
	if err != nil {
		return nil, err
	}
	r.readPastPage = now
	paged := make(map[revision.Revision]bool, len(page))
	for _, row := range page {
		paged[row.Revision] = true
	}
	var others fair.Queue[string, table.Row]
	for _, row := range rows {
		if !paged[row.Revision] && isDue(row, at) {
			others.Push(table.FirstSegment(row.Key), row, 1)
		}
	}
	return append(others.Pop(expiryPage), page...), nil
}

// noteBacklog adds to the gauge, which the polls and the sweep share.
func (r *reaper) noteBacklog(due int) {
	r.store.Metrics().ExpiryBacklog.Add(float64(due - r.backlog))
	r.backlog = due
}

// neglected reports whether an object is well past its deadline, and nobody has begun on those due at an earlier look.
// full means that due is from a full page.
func (r *reaper) neglected(ctx context.Context, due []table.Row, full bool, now revision.Timestamp) (bool, error) {
	last := r.firstDue
	untouched := slices.ContainsFunc(due, func(row table.Row) bool { return row.Revision == last.Revision })
	if !untouched && full && last.Key != "" {
		// A flood may only have pushed it off the page.
		row, err := r.store.Get(ctx, last.Key)
		if err != nil {
			return false, err
		}
		untouched = row != nil && row.Revision == last.Revision
	}
	if !untouched {
		r.firstDue = due[0]
		return false, nil
	}
	overdue := func(row table.Row) bool { return now.Sub(row.Deadline()) > neglectedAfter }
	return overdue(last) || slices.ContainsFunc(due, overdue), nil
}

func (r *reaper) delete(ctx context.Context, due []table.Row) error {
	deletes := make([]table.Write, len(due))
	for i, row := range due {
		deletes[i] = table.Write{
			Key: row.Key, Expect: row.Revision, Delete: true,
			Flow: "expiry of " + table.FirstSegment(row.Key), Applied: r.store.Metrics().Expired.Inc,
		}
	}
	results, err := r.store.WriteAll(ctx, deletes)
	// Servers that race may each lose some deletes. Only the last one decides, so
	// that the server which is furthest ahead stays at work.
	last := results[len(results)-1]
	r.atWork = err != nil || last.Applied || last.Current != nil
	return err
}
