package kv

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A call is overdue once it has taken patienceFactor times as long as usual.
	// Going by what is usual keeps an overloaded Spanner from being asked twice.
	patienceFactor = 4
	leastPatience  = 25 * time.Millisecond
	mostPatience   = 2 * time.Second
)

var errNoAnswer = fmt.Errorf("no answer from Spanner in %s", rpcTimeout)

// pace learns how long one kind of call usually takes. Its zero value is ready.
type pace struct{ usual atomic.Int64 }

func (p *pace) patience() time.Duration {
	return min(max(patienceFactor*time.Duration(p.usual.Load()), leastPatience), mostPatience)
}

// observe counts an overdue call as just overdue, so that one outlier changes little.
func (p *pace) observe(took time.Duration) {
	p.usual.Add((int64(min(took, p.patience())) - p.usual.Load()) / 8)
}

// hedge returns the first outcome of read, which it sends again whenever Spanner
// has been silent for too long. The client takes its connections in turn, so the
// copy is likely to go another way. read calls heard for each part of a long
// answer, which ends the other copies.
//
// Only reads are safe to hedge. A commit that is sent again could apply twice.
func hedge[T any](ctx context.Context, p *pace, read func(ctx context.Context, heard func()) (T, error)) (result T, err error) {
	type outcome struct {
		result T
		err    error
	}
	copies, outcomes := &copies{}, make(chan outcome, 1)
	defer copies.end()
	send := func() {
		copies.start(ctx, func(own context.Context, heard func()) {
			if result, err := read(own, heard); own.Err() == nil || ctx.Err() != nil {
				select {
				case outcomes <- outcome{result, err}:
				default:
				}
			}
		})
	}

	started, wait, silence := time.Now(), p.patience(), time.Duration(0)
	timer := time.NewTimer(wait)
	defer timer.Stop()
	for send(); ; timer.Reset(wait) {
		select {
		case first := <-outcomes:
			if first.err == nil {
				p.observe(time.Since(started))
			}
			return first.result, first.err
		case <-timer.C:
		}
		if silence += wait; copies.heard.Swap(false) {
			silence = 0
		} else if silence >= rpcTimeout {
			return result, errNoAnswer
		} else {
			send()
			wait = min(2*wait, rpcTimeout-silence)
		}
	}
}

// copies are the calls in flight for one read.
type copies struct {
	running sync.WaitGroup
	heard   atomic.Bool

	mu      sync.Mutex
	cancels []context.CancelFunc
}

func (c *copies) start(ctx context.Context, call func(ctx context.Context, heard func())) {
	c.mu.Lock()
	defer c.mu.Unlock()
	own := len(c.cancels)
	ctx, cancel := context.WithCancel(ctx)
	c.cancels = append(c.cancels, cancel)
	c.running.Go(func() {
		call(ctx, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			// Invariant: one copy always goes on, as one that has been ended ends no other.
			if ctx.Err() == nil {
				c.heard.Store(true)
				c.cancelAllBut(own)
			}
		})
	})
}

func (c *copies) cancelAllBut(kept int) {
	for i, cancel := range c.cancels {
		if i != kept {
			cancel()
		}
	}
}

func (c *copies) end() {
	c.mu.Lock()
	c.cancelAllBut(-1)
	c.mu.Unlock()
	c.running.Wait()
}
