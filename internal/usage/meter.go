// Package usage adds up what each tenant stores and writes, and judges its writes by its quota.
//
// An account is one count of the tenant's rows, plus the changes since, which every
// replica sees in its own feed. So no write needs a scan or a shared counter.
package usage

import (
	"context"
	"encoding/json"
	"strings"
	"sync"
	"time"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// reportPoll is how often Report looks whether the usage has become current.
const reportPoll = 5 * time.Millisecond

// Tenant is what the meter needs to know of a record.
type Tenant struct {
	Name, State string
	Quota       Quota
	// InUse is false for a tenant that is dropped, and for a record that is no tenant's.
	InUse bool
	// Dropping means that its rows are being deleted, so none may be added.
	Dropping bool
	// Written is the revision of the record.
	Written revision.Revision
}

// Meter keeps the accounts up to date from the feed, which it passes on to Sink.
// Its copies of the records may be late, so nothing that must be exact depends on them.
type Meter struct {
	feed.Sink
	decode func(record table.Row) Tenant
	// countWanted wakes Count.
	countWanted chan struct{}

	mu sync.Mutex
	// Invariant: every account has had its changes up to applied, since it was opened.
	applied revision.Revision
	// accounts are by the tenant's name. That of the whole database has the empty name.
	accounts map[string]*meteredAccount
	// defaults is nil until MeterTenants.
	defaults *Quota
	// recordsDue means that the records must be read, as changes to them may have been missed.
	recordsDue bool
}

// meteredAccount's own fields are guarded by the meter's lock.
type meteredAccount struct {
	*Account
	tenant Tenant
	// stored is the row with the last report. Once that is deleted, only its revision is set.
	stored   table.Row
	countDue bool
	// asked means that a call has needed the account in this report period.
	asked bool
}

// NewMeter returns a meter with no accounts.
func NewMeter(decode func(record table.Row) Tenant) *Meter {
	return &Meter{decode: decode, accounts: map[string]*meteredAccount{}, countWanted: make(chan struct{}, 1)}
}

// MeterTenants gives every tenant an account, with the defaults where it has no quota of its own.
func (m *Meter) MeterTenants(defaults Quota) {
	registerGauges()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.defaults, m.recordsDue = &defaults, true
	m.wake()
}

// Publish implements feed.Sink.
func (m *Meter) Publish(changes []table.Change, through revision.Revision) {
	m.apply(changes, through)
	m.Sink.Publish(changes, through)
}

// SkipChangesUpTo implements feed.Sink.
func (m *Meter) SkipChangesUpTo(at revision.Revision) {
	m.countAgain(at)
	m.Sink.SkipChangesUpTo(at)
}

// EndWatchesBelow implements feed.Sink.
func (m *Meter) EndWatchesBelow(at revision.Revision) {
	m.countAgain(at)
	m.Sink.EndWatchesBelow(at)
}

func (m *Meter) apply(changes []table.Change, through revision.Revision) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.applied = through
	for i := range changes {
		change := &changes[i]
		if change.Key < table.FirstClientKey {
			m.noteRow(table.Row{Key: change.Key, Value: change.Value, Revision: change.Revision})
			continue
		}
		if whole := m.accounts[""]; whole != nil {
			whole.Apply(change)
		}
		if own := m.accountOfKey(change.Key); own != nil {
			own.Apply(change)
		}
	}
}

func (m *Meter) countAgain(at revision.Revision) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.applied, m.recordsDue = at, true
	for _, a := range m.accounts {
		a.countDue = true
	}
	m.wake()
}

// noteRow takes records and stored reports in any order, from the feed or from a read.
func (m *Meter) noteRow(row table.Row) {
	if strings.HasPrefix(row.Key, table.RecordPrefix) {
		m.noteTenant(m.decode(row))
	}
	name, isReport := strings.CutPrefix(row.Key, table.UsagePrefix)
	if a := m.accounts[name]; isReport && a != nil && row.Revision > a.stored.Revision {
		a.stored = row
		if report := DecodeReport(row.Value); report != nil {
			a.Assume(*report)
		}
	}
}

// DecodeReport returns nil for a report that is damaged, which a replica soon replaces.
func DecodeReport(value []byte) *Report {
	report := &Report{}
	if json.Unmarshal(value, report) != nil {
		return nil
	}
	return report
}

// NoteTenant takes a record that may be newer than the feed's.
func (m *Meter) NoteTenant(t Tenant) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.noteTenant(t)
}

func (m *Meter) noteTenant(t Tenant) {
	if m.defaults == nil || t.Name == "" || !t.InUse && m.accounts[t.Name] == nil {
		return
	}
	if a := m.open(t.Name); t.Written > a.tenant.Written {
		a.tenant = t
		a.SetQuota(t.Quota.Or(*m.defaults))
	}
}

// Account returns that of a tenant, or with no name that of the whole database.
func (m *Meter) Account(name string) *Account {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.open(name)
	a.asked = true
	return a.Account
}

func (m *Meter) open(name string) *meteredAccount {
	if a := m.accounts[name]; a != nil {
		return a
	}
	a := &meteredAccount{Account: NewAccount("", Quota{}), countDue: true}
	if name != "" {
		a.Account = NewAccount(table.TenantPrefix(name), Quota{})
	}
	if name != "" && m.defaults != nil {
		a.SetQuota(Quota{}.Or(*m.defaults))
	}
	m.accounts[name] = a
	m.wake()
	return a
}

// Report returns an account's usage once it is counted, and has the changes up to
// a revision. If ctx ends first, it returns what is known.
func (m *Meter) Report(ctx context.Context, name string, upTo revision.Revision) Report {
	for {
		m.mu.Lock()
		current := m.applied >= upTo
		m.mu.Unlock()
		report, counted := m.Account(name).Report()
		if current && counted || !pause.For(ctx, reportPoll) {
			return report
		}
	}
}

// SizeOf returns the bytes of a tenant's value if that is large, and otherwise zero.
// The committer can then keep a write that replaces it apart from other tenants' writes.
func (m *Meter) SizeOf(key string) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	if a := m.accountOfKey(key); a != nil {
		return a.SizeOf(key)
	}
	return 0
}

func (m *Meter) accountOfKey(key string) *meteredAccount {
	if name := table.FirstSegment(key); name != "" {
		return m.accounts[name]
	}
	return nil
}

func (m *Meter) wake() {
	select {
	case m.countWanted <- struct{}{}:
	default:
	}
}
