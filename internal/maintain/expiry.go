package maintain

import (
	"context"
	"slices"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// expiryPage is also the most deletes that other writes ever queue behind.
	expiryPage = 500
	// neglectedAfter is longer than a server at work leaves an object.
	neglectedAfter = interval * 3 / 2
)

// reaper deletes objects whose TTL has run out. Spanner's own row deletion can
// lag by days, and would bypass the lanes.
//
// Any number of servers may reap: each delete names the revision that expired, so
// one of them wins, and a renewed object survives. To spare the losers their
// transactions, a server stands by until it sees nobody at work, and again when it loses.
type reaper struct {
	store      *kv.Store
	atWork bool
	// lastDue is what was due at the last look, while standing by.
	lastDue map[revision.Revision]bool
}

// reap deletes everything that is due, unless another server is doing so.
func (r *reaper) reap(ctx context.Context) error {
	// The first commit finds out cheaply whether another server is at work.
	for most := revision.Slots; ; most = expiryPage {
		rows, now, err := r.store.Expiring(ctx, expiryPage)
		if err != nil {
			return err
		}
		more := len(rows) == expiryPage
		// The index holds only a hint. Both these times are Spanner's.
		due := slices.DeleteFunc(rows, func(row table.Row) bool { return row.TTL <= 0 || row.Deadline() > now })
		r.store.Metrics().ExpiryBacklog.Set(float64(len(due)))
		if !r.atWork && !r.neglected(due, now) || len(due) == 0 {
			return nil
		}
		if len(due) > most {
			due, more = due[:most], true
		}
		if err := r.delete(ctx, due); err != nil || !r.atWork || !more {
			return err
		}
	}
}

// neglected reports whether an object is well past its deadline, and not just behind others:
// it was among the first to be deleted at the last look too.
func (r *reaper) neglected(due []table.Row, now revision.Timestamp) (stayed bool) {
	before := r.lastDue
	r.lastDue = make(map[revision.Revision]bool, len(due))
	for _, row := range due {
		r.lastDue[row.Revision] = true
		stayed = stayed || before[row.Revision] && now.Sub(row.Deadline()) > neglectedAfter
	}
	return stayed
}

func (r *reaper) delete(ctx context.Context, due []table.Row) error {
	deletes := make([]kv.Write, len(due))
	for i, row := range due {
		deletes[i] = kv.Write{Key: row.Key, Expect: row.Revision, Delete: true}
	}
	results, err := r.store.WriteAll(ctx, deletes)
	r.atWork = true
	for _, result := range results {
		if result.Applied {
			r.store.Metrics().Expired.Inc()
		} else if err == nil && result.Current == nil {
			r.atWork = false
		}
	}
	return err
}
