package engine

import (
	"strings"
	"sync"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

// meter keeps accounts up to date from the feed, which it passes on. It has none
// until an endpoint asks. metering.go does its reading and writing.
//
// It holds a copy of each tenant's record, for the quota and the metrics. Nothing that must be exact depends on that.
type meter struct {
	feed.Sink
	// countWanted wakes the counter.
	countWanted chan struct{}

	mu sync.Mutex
	// Invariant: every account has had its changes up to frontier, since it was opened.
	frontier revision.Revision
	// accounts are by the tenant's name. That of the whole database has none.
	accounts map[string]*account
	// defaults is nil unless every tenant is metered.
	defaults *usage.Quota
	// missed means that the tenants' records must be read, as changes to them may have been missed.
	missed bool
}

// account's own fields are guarded by the meter's lock.
type account struct {
	*usage.Account
	name, prefix string
	record       Record
	countDue     bool
	// stored is the usage row. Only its revision is set once it has been deleted.
	stored table.Row
}

func newMeter() *meter {
	return &meter{accounts: map[string]*account{}, countWanted: make(chan struct{}, 1)}
}

// Publish implements feed.Sink.
func (m *meter) Publish(changes []table.Change, through revision.Revision) {
	m.apply(changes, through)
	m.Sink.Publish(changes, through)
}

// SkipChangesUpTo implements feed.Sink.
func (m *meter) SkipChangesUpTo(at revision.Revision) {
	m.startAgain(at)
	m.Sink.SkipChangesUpTo(at)
}

// EndWatchesBelow implements feed.Sink.
func (m *meter) EndWatchesBelow(at revision.Revision) {
	m.startAgain(at)
	m.Sink.EndWatchesBelow(at)
}

func (m *meter) apply(changes []table.Change, through revision.Revision) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.frontier = through
	if len(m.accounts) == 0 && m.defaults == nil {
		return
	}
	for i := range changes {
		change := &changes[i]
		if change.Key < table.FirstClientKey {
			m.noteRow(table.Row{Key: change.Key, Value: change.Value, Revision: change.Revision})
			continue
		}
		if whole := m.accounts[""]; whole != nil {
			whole.Apply(change)
		}
		if own := m.tenantHolding(change.Key); own != nil {
			own.Apply(change)
		}
	}
}

func (m *meter) tenantHolding(key string) *account {
	if name := table.FirstSegment(key); name != "" {
		return m.accounts[name]
	}
	return nil
}

func (m *meter) noteRow(row table.Row) {
	if strings.HasPrefix(row.Key, table.RecordPrefix) {
		m.noteRecord(decodeRecord(row))
	}
	if name, isUsage := strings.CutPrefix(row.Key, table.UsagePrefix); isUsage {
		if a := m.accounts[name]; a != nil && row.Revision > a.stored.Revision {
			a.stored = row
		}
	}
}

func (m *meter) refresh(r Record) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.noteRecord(r)
}

// noteRecord takes them in any order, from the feed or from a read.
func (m *meter) noteRecord(r Record) {
	name := r.TenantName()
	if m.defaults == nil || name == "" || !r.Tenant && m.accounts[name] == nil {
		return
	}
	if a := m.open(name); r.written > a.record.written {
		a.record = r
		a.SetQuota(r.Quota.Or(*m.defaults))
		m.wake()
	}
}

func (m *meter) startAgain(at revision.Revision) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.frontier, m.missed = at, true
	for _, a := range m.accounts {
		a.countDue = true
	}
	m.wake()
}

func (m *meter) wake() {
	select {
	case m.countWanted <- struct{}{}:
	default:
	}
}

// open returns an account, which it opens if need be. It needs the lock.
func (m *meter) open(name string) *account {
	if a := m.accounts[name]; a != nil {
		return a
	}
	a, quota := &account{name: name, countDue: true}, usage.Quota{}
	if name != "" {
		a.prefix = TenantPrefix(name)
	}
	if name != "" && m.defaults != nil {
		quota = quota.Or(*m.defaults)
	}
	a.Account, m.accounts[name] = usage.NewAccount(a.prefix, quota), a
	m.wake()
	return a
}

// accountOf returns that of a tenant, or with no name that of the whole database.
func (m *meter) accountOf(name string) *usage.Account {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.open(name).Account
}

// sizeOf lets the committer keep a write that replaces a large value apart from other tenants' writes.
func (m *meter) sizeOf(key string) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	if a := m.tenantHolding(key); a != nil {
		return a.SizeOf(key)
	}
	return 0
}

func (m *meter) hasReached(rev revision.Revision) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.frontier >= rev
}
