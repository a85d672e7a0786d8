package engine

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

const (
	// countPage and countTimeout bound one call of a count.
	countPage    = 10_000
	countTimeout = 5 * time.Minute
	// A tenant's usage is stored at most once in reportPeriod, and a replica stores one commit of them in each reportTick.
	reportPeriod = 10 * time.Second
	reportTick   = time.Second
	usagePoll    = 5 * time.Millisecond
)

// MeterTenants keeps every tenant's usage, holds it to its quota, and reports it until Close. The engine must be serving.
func (e *Engine) MeterTenants(defaults usage.Quota) {
	m := e.meter
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.defaults == nil {
		e.chores.Go(func() { e.reportUsage(e.serving) })
	}
	m.defaults, m.missed = &defaults, true
	m.wake()
}

// Usage returns that of a tenant, or of the whole database for any other cluster.
// If ctx ends before it is current, it returns what is known.
func (c *Cluster) Usage(ctx context.Context) usage.Report {
	e := c.engine
	account := e.meter.accountOf(c.tenant)
	heads, err := e.Heads(ctx)
	if err == nil {
		e.Await(heads.Revision)
	}
	for {
		current := err != nil || e.meter.hasReached(heads.Revision)
		if report, counted := account.Report(); current && counted || !pause.For(ctx, usagePoll) {
			return report
		}
	}
}

// countAccounts reads the tenants' records, and each account's rows, whenever the feed cannot vouch for them.
func (e *Engine) countAccounts(ctx context.Context) {
	for ctx.Err() == nil {
		err := e.loadTenants(ctx)
		if err == nil {
			err = e.countNext(ctx)
		}
		if err != nil && ctx.Err() == nil {
			e.Log().Failure(err, "The usage of the tenants could not be counted, and will be tried again")
			pause.For(ctx, reportTick)
		}
	}
}

func (e *Engine) loadTenants(ctx context.Context) error {
	m := e.meter
	m.mu.Lock()
	due := m.missed && m.defaults != nil
	m.missed = false
	m.mu.Unlock()
	if !due {
		return nil
	}
	tenants, err := e.Tenants(ctx)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.missed = m.missed || err != nil
	for _, t := range tenants {
		m.noteRecord(t.Record)
		if t.usageRow != nil {
			m.noteRow(*t.usageRow)
		}
		if t.Usage != nil {
			m.open(t.TenantName()).Assume(*t.Usage)
		}
	}
	return err
}

// countNext counts one account, or waits until there may be one to count.
func (e *Engine) countNext(ctx context.Context) error {
	m := e.meter
	m.mu.Lock()
	var next *account
	for _, a := range m.accounts {
		if a.countDue && a.record.State != Dropped {
			next = a
		}
	}
	if next == nil {
		m.mu.Unlock()
		select {
		case <-m.countWanted:
		case <-ctx.Done():
		}
		return nil
	}
	at := m.frontier.Timestamp()
	rows := next.BeginCount(at)
	next.countDue = false
	m.mu.Unlock()

	if err := e.countRows(ctx, at, table.Prefix(next.prefix), rows); err != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		next.countDue = true
		return err
	}
	next.EndCount(rows)
	return nil
}

// countRows takes zero for the time of a database that has never had an object.
func (e *Engine) countRows(ctx context.Context, at revision.Timestamp, rest table.Range, rows *usage.Tally) error {
	for seen := countPage; seen == countPage && at != 0; {
		seen = 0
		bounded, cancel := context.WithTimeout(ctx, countTimeout)
		err := e.store.Client().Sizes(bounded, at, rest, countPage, func(key string, valueBytes int) {
			rows.Add(key, valueBytes)
			rest = rest.After(key)
			seen++
		})
		cancel()
		if err != nil {
			return err
		}
	}
	return nil
}

// reportUsage keeps the metrics current, and the rows that `tenant ls` reads.
func (e *Engine) reportUsage(ctx context.Context) {
	series := map[string]*metrics.Usage{}
	// Jitter keeps replicas from racing to store the same rows.
	for measured := time.Now(); pause.For(ctx, wait.Jitter(reportTick, 0.2)); {
		accounts, period := e.meter.tenantAccounts(), time.Since(measured)
		if period >= reportPeriod {
			measured = time.Now()
		}
		var writes []kv.Write
		for _, a := range accounts {
			if series[a.name] == nil {
				series[a.name] = metrics.ForUsage(e.Database(), a.name)
			}
			if period >= reportPeriod {
				a.MeasureRate(period)
			}
			if !a.record.IsCluster() {
				series[a.name].Hide()
				continue
			}
			report, counted := a.Report()
			series[a.name].Show(a.record.Shown(), report)
			if counted && len(writes) < revision.Slots {
				writes = a.appendReport(writes, report, e.Now())
			}
		}
		// A conflict means that another replica has been quicker.
		if _, err := e.store.WriteAll(ctx, writes); err != nil && ctx.Err() == nil {
			e.Log().Failure(err, "The usage of the tenants could not be stored")
		}
	}
}

// tenantAccounts returns copies of those that have a record, with the oldest stored report first.
func (m *meter) tenantAccounts() (found []account) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for a := range maps.Values(m.accounts) {
		if a.record.written != 0 {
			found = append(found, *a)
		}
	}
	slices.SortFunc(found, func(a, b account) int { return cmp.Compare(a.stored.Revision, b.stored.Revision) })
	return found
}

// appendReport adds the write that stores a report, if that is due.
func (a *account) appendReport(writes []kv.Write, report usage.Report, now revision.Timestamp) []kv.Write {
	write := kv.Write{Key: table.UsagePrefix + a.name, Flow: "usage reports"}
	if len(a.stored.Value) > 0 {
		write.Expect = a.stored.Revision
	}
	write.Value, _ = json.Marshal(report) // It has only numbers and text.
	if now.Sub(write.Expect.Timestamp()) < reportPeriod || bytes.Equal(write.Value, a.stored.Value) || a.record.State == Dropping {
		return writes
	}
	return append(writes, write)
}
