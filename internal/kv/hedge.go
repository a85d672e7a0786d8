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
	// A call is overdue once it has taken patienceFactor times as long as usual.
	// Going by what is usual keeps an overloaded Spanner from being asked twice.
	patienceFactor = 4
	leastPatience  = 25 * time.Millisecond
	mostPatience   = 2 * time.Second

	// Each kind of read may send spareBurst spares, and then one for every answersASpare that are answered.
	spareBurst    = 50
	answersASpare = 10
)

var errNoAnswer = fmt.Errorf("no answer from Spanner in %s", rpcTimeout)

// pace says when one kind of call is overdue. Its zero value learns how long one
// usually takes, and gives up after rpcTimeout of silence.
type pace struct {
	usual atomic.Int64
	// owed is the answers that would make up for the spares sent so far.
	owed atomic.Int64
	// fixed is the patience with a read that holds up only its caller. Such a read
	// never gives up, as the caller may have no deadline: a watch cache has none.
	fixed time.Duration
}

func (p *pace) patience() time.Duration {
	return cmp.Or(p.fixed, min(max(patienceFactor*time.Duration(p.usual.Load()), leastPatience), mostPatience))
}

// observe counts an overdue call as just overdue, so that one outlier changes little.
func (p *pace) observe(took time.Duration) {
	p.usual.Add((int64(min(took, p.patience())) - p.usual.Load()) / 8)
	if p.owed.Load() > 0 {
		p.owed.Add(-1)
	}
}

// affordsSpare spends from the budget, so that a Spanner which pushes every call back is
// not sent each of them many times. A long silence is always worth one, as the call may be lost.
func (p *pace) affordsSpare(silence time.Duration) bool {
	if silence >= mostPatience {
		return true
	}
	if p.owed.Load() >= spareBurst*answersASpare {
		return false
	}
	p.owed.Add(answersASpare)
	return true
}

// hedge returns the first outcome of read, which it sends again whenever Spanner
// has been silent for too long. The client takes its connections in turn, so the
// spare is likely to go another way. read takes each part of a long answer through its call.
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
	r.kept, r.spare = first, &call{cancel: func() {}}
	var spares sync.WaitGroup
	spares.Go(func() {
		for wait, silence := p.patience(), time.Duration(0); pause.For(racing, wait); {
			silence += wait
			spare, silent := r.spareIfSilent(racing, func() bool { return p.affordsSpare(silence) })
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
			if spare != nil {
				spares.Go(func() { run(spare) })
			}
		}
	})
	run(first)
	spares.Wait()
	if err == nil {
		p.observe(time.Since(started))
	}
	return result, err
}

// race is the calls of one read. At most two are in flight, so that an overloaded Spanner gets no pile of them.
type race struct {
	mu sync.Mutex
	// Invariant: kept is the call that was heard last, or else the first. Only spare is ever cancelled.
	kept, spare *call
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

// spareIfSilent reports whether no part has been taken since it was last asked. It then replaces the spare, if it may.
func (r *race) spareIfSilent(ctx context.Context, may func() bool) (spare *call, silent bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.heard || r.busy {
		r.heard = false
		return nil, false
	}
	if !may() {
		return nil, true
	}
	r.spare.cancel()
	r.spare = r.newCall(ctx)
	return r.spare, true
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
	if c == r.spare {
		r.kept, r.spare = c, r.kept
	}
	r.spare.cancel()
	r.busy = true
	r.mu.Unlock()

	err := use()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.heard, r.busy = true, false
	return err
}
