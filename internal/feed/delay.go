package feed

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// delayLimit is the longest that an answer waits for its event.
	delayLimit = 100 * time.Millisecond
	// essentialLimit is that for an Essential wait.
	essentialLimit = time.Second

	// The budget for reading ahead of the stream is in rows. A large row counts once for each KB.
	budgetPerSecond = 1000
	budgetBurst     = 20_000

	// While reads are slow, only so many answers wait. That covers a person's or a test's updates, and costs a busy server little.
	slowWaitsPerSecond = 5
	slowWaitsBurst     = 20

	// othersForgottenAfter is several times the ten seconds in which an idle apiserver writes once.
	othersForgottenAfter = time.Minute
)

// Need says what an answer's wait for its event is worth.
type Need int

const (
	// Useful spares a conflict. Such a wait is left out once the budget for reads is spent, and is rationed while they are slow.
	Useful Need = iota
	// Essential is for a client that does not recover from a conflict.
	Essential
)

// WaitUntilPublished lets the answer to a write come with its event, so that a controller does not act on what
// it has just replaced. Other servers' earlier commits are read directly for that. It gives up after a limit.
func (f *Feed) WaitUntilPublished(ctx context.Context, rev revision.Revision, need Need) {
	longest := delayLimit
	switch {
	case rev <= revision.Revision(f.published.Load()):
		return
	case need == Essential:
		longest = essentialLimit
	case f.readBudget.Tokens() <= 0 || !f.affordsWait():
		return
	}
	f.send(func(m *machine) { m.answerWaits(rev) })
	limit := time.NewTimer(longest)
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

// WaitForOtherServers is WaitUntilPublished for a watch on another server, if there is one. That server
// cannot be asked, so the wait is as long as other servers' commits have lately taken to be published here.
func (f *Feed) WaitForOtherServers(ctx context.Context, rev revision.Revision, need Need) {
	f.mu.Lock()
	others := f.others
	f.mu.Unlock()
	now := f.store.Now()
	if others.last != 0 && now.Sub(others.last) < othersForgottenAfter && (need == Essential || f.affordsWait()) {
		pause.For(ctx, min(rev.Timestamp().Add(others.peak).Sub(now), delayLimit))
	}
}

func (f *Feed) affordsWait() bool { return !f.readsAreSlow.Load() || f.slowWaits.Allow() }

// readsAreSlow reports whether the read that an event needs costs more than the conflict that waiting for it may spare.
// That is so on the emulator, whose reads wait for its clock.
func (m *machine) readsAreSlow() bool { return m.usualCommit > 0 && m.heads.Usual > 2*m.usualCommit }

func (f *Feed) nextAdvance() <-chan struct{} {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.advance == nil {
		f.advance = make(chan struct{})
	}
	return f.advance
}

// spendOn charges the budget for a commit that the stream would have brought. Consistent reads
// cause such reads even when the budget is spent, so it stops charging once a second's worth is owed.
func (f *Feed) spendOn(commit *table.Commit) {
	if f.readBudget.Tokens() > -budgetPerSecond {
		rows := max(2*len(commit.Changes), int(commit.Size()/1000))
		f.readBudget.ReserveN(time.Now(), min(rows, budgetBurst))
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
		o.peak = max(min(now.Sub(o.waiting), delayLimit), o.peak-o.peak/32)
		o.waiting = 0
	}
}
