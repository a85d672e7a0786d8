package usage

import (
	"cmp"
	"errors"
	"time"

	"github.com/spannerstore/spannerstore/internal/kubekeys"
)

var (
	// ErrNoSpace refuses a write that would grow a tenant past its quota of bytes.
	ErrNoSpace = errors.New("the tenant's quota of bytes is used up")
	// ErrTooFast refuses a write past the quota of writes a second.
	ErrTooFast = errors.New("the tenant's quota of writes a second is used up")
)

// Unlimited is a quota's value for no limit, where zero is the replicas' default.
const Unlimited = -1

const (
	// smallGrowth is what an update may add to an object past the quota, as a node's status does.
	smallGrowth = 4 << 10
	// graceShare is the part of the quota that such updates may add together.
	graceShare = 10
)

// Quota limits a tenant. Its JSON is part of the stored format.
type Quota struct {
	Bytes           int64 `json:"bytes,omitzero"`
	WritesPerSecond int64 `json:"writesPerSecond,omitzero"`
}

// Or returns the quota that is in force, in which zero means no limit.
func (q Quota) Or(defaults Quota) Quota {
	return Quota{max(cmp.Or(q.Bytes, defaults.Bytes), 0), max(cmp.Or(q.WritesPerSecond, defaults.WritesPerSecond), 0)}
}

// share is the objects that a part of the quota is for. A flood of Events then
// blocks nothing else, and no other flood costs a leader or a node its lease.
type share int

const (
	ordinary share = iota
	events
	leases
	shares
)

// shareOf takes a key without its tenant's prefix.
func shareOf(key string) share {
	switch kubekeys.KindOf(key) {
	case kubekeys.Event:
		return events
	case kubekeys.Lease:
		return leases
	default:
		return ordinary
	}
}

// of returns a share's own quota, which comes on top of the ordinary one.
func (q Quota) of(s share) Quota {
	quarter := func(n int64) int64 { return n/4 + min(n%4, 1) }
	if s != ordinary {
		q.Bytes = quarter(q.Bytes)
	}
	if s == events {
		q.WritesPerSecond = quarter(q.WritesPerSecond)
	}
	return q
}

// bucket is a second's worth of writes. Every replica's writes drain it as the feed
// shows them, and an overdraft is paid back. So replicas share a rate without talking.
type bucket struct {
	// spent is the writes that time has not yet made up for.
	spent float64
	at    time.Time
	// inFlight counts this replica's writes, which the feed cannot show yet.
	inFlight int64
}

func (b *bucket) refill(rate int64) {
	now := time.Now()
	b.spent = max(b.spent-now.Sub(b.at).Seconds()*float64(rate), 0)
	b.at = now
}

func (b *bucket) spend(rate int64) {
	if rate > 0 {
		b.refill(rate)
		// A feed that catches up shows old writes all at once.
		const mostSeconds = 10
		b.spent = min(b.spent+1, mostSeconds*float64(rate))
	}
}

func (b *bucket) hasRoom(rate int64) bool {
	b.refill(rate)
	return rate == 0 || b.spent+float64(b.inFlight)+1 <= float64(rate)
}

// space judges one share's bytes.
type space struct {
	// ceiling is how far small updates may take it, or zero while it is within its quota.
	ceiling int64
}

func (s *space) admits(used, growth, quota int64, update bool) bool {
	if quota == 0 || used+smallGrowth <= quota {
		s.ceiling = 0
	}
	if quota == 0 || growth <= 0 || used+growth <= quota {
		return true
	}
	// A quota may have been set below what is stored.
	s.ceiling = cmp.Or(s.ceiling, max(used, quota)+quota/graceShare)
	return update && growth <= smallGrowth && used+growth <= s.ceiling
}
