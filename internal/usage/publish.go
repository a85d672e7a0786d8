package usage

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// A tenant's usage is stored at most once in reportPeriod. A replica stores at most one commit of reports in each reportTick.
	reportPeriod = 10 * time.Second
	reportTick   = time.Second
)

// PublishReports keeps the metrics current, and the rows that `tenant ls` reads. It ends with ctx.
func (m *Meter) PublishReports(ctx context.Context, store *kv.Store) {
	var shown gauges
	// Jitter keeps replicas from racing to store the same rows.
	for periodBegan := time.Now(); pause.For(ctx, wait.Jitter(reportTick, 0.2)); {
		if period := time.Since(periodBegan); period >= reportPeriod {
			m.endPeriod(period)
			periodBegan = time.Now()
		}
		values := make(gauges, len(shown))
		var writes []table.Write
		for _, a := range m.tenantsInUse() {
			report, counted := a.Report()
			values.add(a.tenant, report)
			if counted && len(writes) < revision.Slots {
				writes = a.appendWrite(writes, report, store.Now())
			}
		}
		values.replace(shown, store.Database())
		shown = values
		results, err := store.WriteAll(ctx, writes)
		if err != nil && ctx.Err() == nil {
			store.Log().Failure(err, "The usage of the tenants could not be stored")
		}
		m.noteConflicts(results)
	}
}

// noteConflicts learns of the reports that are in the way: another replica's, or one from before the account was opened.
func (m *Meter) noteConflicts(results []table.Result) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, result := range results {
		if result.Current != nil {
			m.noteRow(*result.Current)
		}
	}
}

// endPeriod measures the rates of writes, and frees the accounts of the tenants that have gone.
func (m *Meter) endPeriod(period time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for name, a := range m.accounts {
		if name != "" && !a.tenant.InUse && !a.asked {
			delete(m.accounts, name)
		}
		a.asked = false
		a.measureRate(period)
	}
}

// tenantsInUse returns copies of their accounts, with the oldest stored report first.
func (m *Meter) tenantsInUse() (found []meteredAccount) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, a := range m.accounts {
		if a.tenant.InUse {
			found = append(found, *a)
		}
	}
	slices.SortFunc(found, func(a, b meteredAccount) int { return cmp.Compare(a.stored.Revision, b.stored.Revision) })
	return found
}

// appendWrite adds the write that stores a report, if that is due.
func (a *meteredAccount) appendWrite(writes []table.Write, report Report, now revision.Timestamp) []table.Write {
	write := table.Write{Key: table.UsagePrefix + a.tenant.Name, Flow: "usage reports"}
	if len(a.stored.Value) > 0 {
		write.Expect = a.stored.Revision
	}
	write.Value, _ = json.Marshal(report) // It has only numbers and text.
	if now.Sub(write.Expect.Timestamp()) < reportPeriod || bytes.Equal(write.Value, a.stored.Value) || a.tenant.Dropping {
		return writes
	}
	return append(writes, write)
}
