package kv

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spannerstore/spannerstore/internal/pause"
)

const (
	// A call is overdue once it has taken overdueFactor times as long as usual.
	// Going by what is usual keeps an overloaded Spanner from being asked twice.
	overdueFactor  = 4
	soonestOverdue = 25 * time.Millisecond
	latestOverdue  = 2 * time.Second

	// Each kind of read may send a burst of copies, and then one for every so many answers.
	copyBurst      = 50
	answersPerCopy = 10
)

var errNoAnswer = fmt.Errorf("no answer from Spanner in %s", rpcTimeout)

// pace is how long one kind of call usually takes, and so when one is overdue. Its zero
// value learns that from the answers. A read that uses it gives up after rpcTimeout of silence.
type pace struct {
	usual atomic.Int64
	// owed is the answers that would make up for the copies sent so far.
	owed atomic.Int64
	// fixed, unless it is zero, says when a read is overdue. It is for a read that delays only its
	// caller. Such a read never gives up, as the caller may have no deadline: a watch cache has none.
	fixed time.Duration
}

func (p *pace) overdueAfter() time.Duration {
	return cmp.Or(p.fixed, min(max(overdueFactor*time.Duration(p.usual.Load()), soonestOverdue), latestOverdue))
}

// observe counts an overdue call as just overdue, so that one outlier changes little.
func (p *pace) observe(took time.Duration) {
	p.usual.Add((int64(min(took, p.overdueAfter())) - p.usual.Load()) / 8)
	if p.owed.Load() > 0 {
		p.owed.Add(-1)
	}
}

// maySendCopy spends from the budget, so that an overloaded Spanner is not sent
// each call many times. A long silence is always worth one, as the call may be lost.
func (p *pace) maySendCopy(silence time.Duration) bool {
	if silence >= latestOverdue {
		return true
	}
	if p.owed.Load() >= copyBurst*answersPerCopy {
		return false
	}
	p.owed.Add(answersPerCopy)
	return true
}

// hedge returns the first outcome of read, which it sends again whenever Spanner
// has been silent for too long. The client takes its connections in turn, so the
// copy is likely to go another way. read must pass each part of a long answer to call.take.
//
// Only reads are safe to hedge. A commit that is sent again could apply twice.
func hedge[T any](ctx context.Context, p *pace, read func(context.Context, *call) (T, error)) (result T, err error) {
	racing, end := context.WithCancel(ctx)
	defer end()
	started, r := time.Now(), &race{}
	var decided sync.Once
	run := func(c *call) {
		found, failure := read(c.ctx, c)
		// A call that lost the race, or was replaced, has no say.
		if c.ctx.Err() == nil || ctx.Err() != nil {
			decided.Do(func() { result, err = found, failure })
			end()
		}
	}
	first := r.newCall(racing)
	r.kept, r.second = first, &call{cancel: func() {}}
	var copies sync.WaitGroup
	copies.Go(func() {
		for wait, silence := p.overdueAfter(), time.Duration(0); pause.For(racing, wait); {
			silence += wait
			second, silent := r.copyIfSilent(racing, func() bool { return p.maySendCopy(silence) })
			switch {
			case !silent:
				silence = 0
			case p.fixed != 0:
				wait *= 2
			case silence < rpcTimeout:
				wait = min(2*wait, rpcTimeout-silence)
			default:
				decided.Do(func() { err = errNoAnswer })
				end()
				return
			}
			if second != nil {
				copies.Go(func() { run(second) })
			}
		}
	})
	run(first)
	copies.Wait()
	if err == nil {
		p.observe(time.Since(started))
	}
	return result, err
}

// race is the calls of one read. At most two are in flight, so that an overloaded Spanner gets no pile of them.
type race struct {
	mu sync.Mutex
	// Invariant: kept is the call that was heard last, or else the first. Only second is ever cancelled.
	kept, second *call
	// heard says that a part has come since the last look, and busy that one is being used.
	heard, busy bool
}

// call is one sending of a read.
type call struct {
	race   *race
	ctx    context.Context
	cancel context.CancelFunc
}

func (r *race) newCall(ctx context.Context) *call {
	ctx, cancel := context.WithCancel(ctx)
	return &call{r, ctx, cancel}
}

// copyIfSilent reports whether no part has been taken since it was last asked. It then replaces the second call, if it may.
func (r *race) copyIfSilent(ctx context.Context, may func() bool) (second *call, silent bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.heard || r.busy {
		r.heard = false
		return nil, false
	}
	if !may() {
		return nil, true
	}
	r.second.cancel()
	r.second = r.newCall(ctx)
	return r.second, true
}

// take ends the other call, and runs use for a part of the answer. So uses never
// overlap, and the time that they take is not Spanner's silence.
func (c *call) take(use func() error) error {
	r := c.race
	r.mu.Lock()
	if err := c.ctx.Err(); err != nil {
		r.mu.Unlock()
		return err
	}
	if c == r.second {
		r.kept, r.second = c, r.kept
	}
	r.second.cancel()
	r.busy = true
	r.mu.Unlock()

	err := use()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.heard, r.busy = true, false
	return err
}
