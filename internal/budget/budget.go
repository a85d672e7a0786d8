// Package budget shares a number of bytes among tenants, so that none holds more than
// its share, and all together no more than the whole.
package budget

import (
	"context"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
)

// Pool is the whole. It is safe for concurrent use.
type Pool struct {
	whole   *semaphore.Weighted
	share   int64
	waiting atomic.Int64
}

// NewPool returns a pool of so many bytes, of which one account may hold share.
func NewPool(bytes, share int64) *Pool {
	return &Pool{whole: semaphore.NewWeighted(bytes), share: min(share, bytes)}
}

// Account is one tenant's part in a pool. It is safe for concurrent use.
type Account struct {
	pool *Pool
	own  *semaphore.Weighted
	// turn lets one claim at a time wait for the pool, so that accounts take turns however many claims each has.
	turn     *semaphore.Weighted
	waiting  atomic.Int64
	onChange func(bytes float64)
}

// NewAccount returns an account that holds nothing. onChange hears of each change in what it holds.
func (p *Pool) NewAccount(onChange func(bytes float64)) *Account {
	return &Account{pool: p, own: semaphore.NewWeighted(p.share), turn: semaphore.NewWeighted(1), onChange: onChange}
}

// Contended reports whether somebody waits for bytes that the account could give back.
func (a *Account) Contended() bool { return a.waiting.Load() > 0 || a.pool.waiting.Load() > 0 }

// Claim is some bytes of an account. It is not safe for concurrent use.
type Claim struct {
	account *Account
	bytes   int64
}

// NewClaim returns a claim of no bytes.
func (a *Account) NewClaim() Claim { return Claim{account: a} }

// Bytes returns what the claim holds.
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
	if !a.pool.whole.TryAcquire(more) {
		a.own.Release(more)
		return false
	}
	c.add(more)
	return true
}

// Await makes the claim so many bytes, or a whole share if that is less. It holds
// nothing while it waits, so that claims never wait for each other in a circle.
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
	if err := a.awaitPool(ctx, bytes); err != nil {
		a.own.Release(bytes)
		return err
	}
	c.add(bytes)
	return nil
}

func (a *Account) awaitPool(ctx context.Context, bytes int64) error {
	if a.pool.whole.TryAcquire(bytes) {
		return nil
	}
	a.pool.waiting.Add(1)
	defer a.pool.waiting.Add(-1)
	if err := a.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer a.turn.Release(1)
	return a.pool.whole.Acquire(ctx, bytes)
}

// Shrink gives back whatever the claim holds beyond so many bytes.
func (c *Claim) Shrink(bytes int64) {
	if surplus := c.bytes - bytes; surplus > 0 {
		c.account.pool.whole.Release(surplus)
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
