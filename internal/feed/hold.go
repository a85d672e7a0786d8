package feed

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// holdLimit is the longest that an answer waits for its event.
	holdLimit = 100 * time.Millisecond

	// The budget for reading ahead of the stream is in rows, each of which counts once for each KB.
	hurriedASecond = 1000
	hurriedBurst   = 20_000

	// othersLinger is several times the ten seconds in which an idle apiserver writes once.
	othersLinger = time.Minute
)

// Hold delays the answer to this process's write at rev until its watchers have the event, so
// that a controller does not act on what it has just replaced. Other servers' earlier commits are
// read directly for that. It promises nothing: it ends at holdLimit, and is skipped past its budget.
func (f *Feed) Hold(ctx context.Context, rev revision.Revision) {
	if f.hurry.Tokens() <= 0 {
		return
	}
	f.Await(rev)
	limit := time.NewTimer(holdLimit)
	defer limit.Stop()
	for advance := f.nextAdvance(); revision.Revision(f.published.Load()) < rev; advance = f.nextAdvance() {
		select {
		case <-advance:
		case <-limit.C:
			return
		case <-ctx.Done():
			return
		}
	}
}

// HoldForOthers is Hold for a watcher that is on another server, if there is one. That
// server cannot be asked, so it is given as long as its own commits take to be published here.
func (f *Feed) HoldForOthers(ctx context.Context, rev revision.Revision) {
	f.mu.Lock()
	others := f.others
	f.mu.Unlock()
	now := f.store.Now()
	if others.last != 0 && now.Sub(others.last) < othersLinger {
		pause.For(ctx, min(rev.Timestamp().Add(others.peak).Sub(now), holdLimit))
	}
}

func (f *Feed) nextAdvance() <-chan struct{} {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.advance == nil {
		f.advance = make(chan struct{})
	}
	return f.advance
}

// spendOn charges for a commit that the stream would have brought. The debt stays small, as consistent reads go on regardless.
func (f *Feed) spendOn(commit *table.Commit) {
	if f.hurry.Tokens() > -hurriedASecond {
		rows := max(2*len(commit.Changes), int(commit.Size()/1000))
		f.hurry.ReserveN(time.Now(), min(rows, hurriedBurst))
	}
}

// othersLag follows how long other servers' commits take to be published here.
type othersLag struct {
	// peak rises at once and falls slowly, so that most commits take less.
	peak time.Duration
	// last is the newest of those commits, and waiting the oldest that is not yet published, or zero.
	last, waiting revision.Timestamp
}

func (o *othersLag) heard(at revision.Timestamp) {
	o.last = max(o.last, at)
	if o.waiting == 0 || at < o.waiting {
		o.waiting = at
	}
}

func (o *othersLag) published(through, now revision.Timestamp) {
	if o.waiting != 0 && o.waiting <= through {
		o.peak = max(min(now.Sub(o.waiting), holdLimit), o.peak-o.peak/32)
		o.waiting = 0
	}
}
