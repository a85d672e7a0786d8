// Package budget shares a number of bytes among tenants, so that none uses more than
// its share, and all together no more than the whole.
package budget

import (
	"context"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/spannerstore/spannerstore/internal/fair"
)

// Pool is the whole. When it is used up, accounts take turns for it. It is safe for concurrent use.
type Pool struct {
	share int64

	mu      sync.Mutex
	free    int64
	waiting fair.Queue[*Account, *request]
}

type request struct {
	bytes   int64
	granted chan struct{}
}

// NewPool returns a pool of so many bytes, of which one account may use share.
func NewPool(bytes, share int64) *Pool { return &Pool{free: bytes, share: min(share, bytes)} }

func (p *Pool) tryAcquire(bytes int64) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if bytes > p.free || p.waiting.Len() > 0 {
		return false
	}
	p.free -= bytes
	return true
}

func (p *Pool) acquire(ctx context.Context, account *Account, bytes int64) error {
	asked := &request{bytes, make(chan struct{})}
	p.update(func() { p.waiting.Push(account, asked, bytes) })
	select {
	case <-asked.granted:
		return nil
	case <-ctx.Done():
	}
	p.update(func() {
		if !p.waiting.Remove(func(r *request) bool { return r == asked }) {
			p.free += bytes // It was granted meanwhile.
		}
	})
	return ctx.Err()
}

// update makes a change under the lock, and then grants requests in turn while they fit.
func (p *Pool) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	p.waiting.Serve(func(r *request) fair.Choice {
		if r.bytes > p.free {
			return fair.Stop
		}
		p.free -= r.bytes
		close(r.granted)
		return fair.Take
	})
}

// Account is one tenant's part in a pool. It is safe for concurrent use.
type Account struct {
	pool     *Pool
	own      *semaphore.Weighted
	waiting  atomic.Int64
	onChange func(bytes float64)
}

// NewAccount returns an account that uses nothing. onChange hears of each change in what it uses.
func (p *Pool) NewAccount(onChange func(bytes float64)) *Account {
	return &Account{pool: p, own: semaphore.NewWeighted(p.share), onChange: onChange}
}

// Contended reports whether somebody waits for bytes that the account could give back.
func (a *Account) Contended() bool {
	a.pool.mu.Lock()
	defer a.pool.mu.Unlock()
	return a.waiting.Load() > 0 || a.pool.waiting.Len() > 0
}

// Claim is some bytes of an account. It is not safe for concurrent use.
type Claim struct {
	account *Account
	bytes   int64
}

// NewClaim returns a claim of no bytes.
func (a *Account) NewClaim() Claim { return Claim{account: a} }

// Bytes returns the size of the claim.
func (c *Claim) Bytes() int64 { return c.bytes }

// TryResize makes the claim so many bytes, unless it would have to wait for them.
func (c *Claim) TryResize(bytes int64) bool {
	a, more := c.account, bytes-c.bytes
	if more <= 0 {
		c.Shrink(bytes)
		return true
	}
	if !a.own.TryAcquire(more) {
		return false
	}
	if !a.pool.tryAcquire(more) {
		a.own.Release(more)
		return false
	}
	c.add(more)
	return true
}

// Await makes the claim so many bytes, or a whole share if that is less. It gives
// everything back before it waits, so that claims never wait for each other in a circle.
func (c *Claim) Await(ctx context.Context, bytes int64) error {
	a := c.account
	bytes = min(bytes, a.pool.share)
	if c.TryResize(bytes) {
		return nil
	}
	c.Release()
	a.waiting.Add(1)
	defer a.waiting.Add(-1)
	if err := a.own.Acquire(ctx, bytes); err != nil {
		return err
	}
	if err := a.pool.acquire(ctx, a, bytes); err != nil {
		a.own.Release(bytes)
		return err
	}
	c.add(bytes)
	return nil
}

// Shrink gives back whatever the claim has beyond so many bytes.
func (c *Claim) Shrink(bytes int64) {
	if surplus := c.bytes - bytes; surplus > 0 {
		pool := c.account.pool
		pool.update(func() { pool.free += surplus })
		c.account.own.Release(surplus)
		c.add(-surplus)
	}
}

// Release gives everything back. The claim can be used again.
func (c *Claim) Release() { c.Shrink(0) }

func (c *Claim) add(bytes int64) {
	c.bytes += bytes
	c.account.onChange(float64(bytes))
}
