package usage

import (
	"hash/maphash"
	"sync"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// largestReported is how many resources a report names.
const largestReported = 3

// Report is a tenant's usage. Its JSON is part of the stored format.
type Report struct {
	Amount
	// Events and Leases are the parts of the amount that have shares of their own.
	Events Amount `json:"events"`
	Leases Amount `json:"leases"`
	// WritesPerSecond is a recent mean, without deletes.
	WritesPerSecond float64 `json:"writesPerSecond"`
	// Quota is the one in force, in which zero means no limit.
	Quota   Quota      `json:"quota"`
	Largest []Resource `json:"largest"`
}

// ChargedBytes returns what counts towards the quota itself.
func (r Report) ChargedBytes() int64 { return r.Bytes - r.Events.Bytes - r.Leases.Bytes }

// Account is the usage under one prefix. It is safe for concurrent use.
type Account struct {
	prefix string

	mu    sync.Mutex
	quota Quota
	tally *tally
	// since is nil unless a count is under way. It has the changes after countAt.
	since   *tally
	countAt revision.Timestamp
	// guess stands in for the first count.
	guess   [shares]Amount
	counted bool

	buckets [shares]bucket
	spaces  [shares]space
	// writes are those since the rate was last measured.
	writes int64
	rate   float64
}

// NewAccount returns an account that has not been counted yet.
func NewAccount(prefix string, quota Quota) *Account {
	return &Account{prefix: prefix, quota: quota, tally: newTally(prefix)}
}

// SetQuota takes the quota in force.
func (a *Account) SetQuota(quota Quota) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if quota != a.quota {
		a.quota, a.spaces = quota, [shares]space{}
	}
}

// Assume takes a stored report for the usage, until the first count ends.
func (a *Account) Assume(stored Report) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.counted {
		a.guess = [shares]Amount{ordinary: {Bytes: stored.ChargedBytes()}, events: stored.Events, leases: stored.Leases}
	}
}

// Apply takes the changes under the prefix, in order.
func (a *Account) Apply(change *table.Change) {
	before, after := len(change.Previous), len(change.Value)
	switch change.Kind {
	case table.Created:
		before = absent
	case table.Deleted:
		after = absent
	case table.Updated:
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.tally.change(change.Key, before, after)
	if before >= largeValue {
		a.tally.forgetGone(change.Key)
	}
	if a.since != nil && change.Revision.Timestamp() > a.countAt {
		a.since.change(change.Key, before, after)
	}
	if after != absent {
		s := a.shareOf(change.Key)
		a.writes++
		a.buckets[s].spend(a.quota.of(s).WritesPerSecond)
	}
}

func (a *Account) shareOf(key string) share { return shareOf(key[len(a.prefix):]) }

// beginCount comes before the rows are counted as of a time. No later change may have been applied yet.
func (a *Account) beginCount(at revision.Timestamp) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.since, a.countAt = newTally(a.prefix), at
}

// endCount takes every row as of that time.
func (a *Account) endCount(rows *tally) {
	a.mu.Lock()
	defer a.mu.Unlock()
	rows.include(a.since)
	a.tally, a.since, a.counted = rows, nil, true
	a.guess, a.spaces = [shares]Amount{}, [shares]space{}
}

// SizeOf returns the bytes of a key's value if that is large, and otherwise zero.
func (a *Account) SizeOf(key string) int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return int(a.tally.large[maphash.String(keySeed, key)])
}

// BeginPut returns ErrTooFast, or else a function to call once the put has ended.
func (a *Account) BeginPut(key string) (end func(), err error) {
	s := a.shareOf(key)
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.buckets[s].hasRoom(a.quota.of(s).WritesPerSecond) {
		return nil, ErrTooFast
	}
	a.buckets[s].inFlight++
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.buckets[s].inFlight--
	}, nil
}

// CheckSpace returns ErrNoSpace unless a value may replace a row, which is nil if there is none.
func (a *Account) CheckSpace(key string, valueBytes int, current *table.Row) error {
	s, growth := a.shareOf(key), amountOf(key, valueBytes).Bytes
	if current != nil {
		growth -= amountOf(key, len(current.Value)).Bytes
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.spaces[s].admits(a.guess[s].Bytes+a.tally.shares[s].Bytes, growth, a.quota.of(s).Bytes, current != nil) {
		return ErrNoSpace
	}
	return nil
}

// measureRate ends a period of so long, whose mean rate of writes the reports then give.
func (a *Account) measureRate(period time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.rate, a.writes = float64(a.writes)/period.Seconds(), 0
}

// Report returns the usage now, which is only a guess unless it has been counted.
func (a *Account) Report() (r Report, counted bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	var parts [shares]Amount
	for s := range parts {
		parts[s] = a.guess[s].plus(a.tally.shares[s])
		r.Amount = r.plus(parts[s])
	}
	r.Events, r.Leases, r.Largest = parts[events], parts[leases], a.tally.largest(largestReported)
	r.WritesPerSecond, r.Quota = a.rate, a.quota
	return r, a.counted
}
