package usage

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

type deafSink struct{}

func (deafSink) Publish([]table.Change, revision.Revision) {}
func (deafSink) SkipChangesUpTo(revision.Revision)         {}
func (deafSink) EndWatchesBelow(revision.Revision)         {}

// replica is a store on a fake Spanner, whose records are the JSON of a Tenant.
type replica struct {
	*testing.T
	store *kv.Store
}

func simulate(t *testing.T, run func(replica)) {
	testkit.QuietLogs(t)
	testkit.InVirtualTime(t, func(t *testing.T) {
		store := kv.New(fakespanner.New(fakespanner.Production).Connect("replica"), kv.Options{Database: t.Name()})
		defer store.Close()
		require.NoError(t, maintain.PrepareToWrite(t.Context(), store))
		run(replica{t, store})
	})
}

func (r replica) startMeter() (m *Meter, stop func()) {
	m = NewMeter(func(record table.Row) Tenant {
		tenant := Tenant{}
		require.NoError(r, json.Unmarshal(record.Value, &tenant))
		tenant.Written = record.Revision
		return tenant
	})
	m.Sink = deafSink{}
	changes, err := feed.Start(r.Context(), r.store, m, feed.Options{})
	require.NoError(r, err)
	m.MeterTenants(Quota{Bytes: 1 << 20})
	ctx, cancel := context.WithCancel(r.Context())
	var running sync.WaitGroup
	running.Go(func() { m.Count(ctx, r.store) })
	running.Go(func() { m.PublishReports(ctx, r.store) })
	return m, func() {
		cancel()
		running.Wait()
		changes.Close()
	}
}

func (r replica) write(w table.Write) table.Result {
	w.Expect = table.AnyRevision
	result, err := r.store.Write(r.Context(), w)
	require.NoError(r, err)
	return result
}

func (r replica) record(tenant Tenant) {
	value, err := json.Marshal(tenant)
	require.NoError(r, err)
	r.write(table.Write{Key: table.RecordPrefix + table.TenantPrefix(tenant.Name), Value: value})
}

func TestCountAndChangesAddUpToWhatIsStored(t *testing.T) {
	for seed := range uint64(10) {
		simulate(t, func(r replica) {
			random, sizes, last := rand.New(rand.NewPCG(seed, 0)), map[string]int{}, revision.Revision(0)
			change := func(times int) {
				for range times {
					key, size := fmt.Sprint("/blue/pods/shop/", random.IntN(8)), testkit.Pick(random, absent, 0, 100, 40<<10)
					last = max(last, r.write(table.Write{Key: key, Delete: size == absent, Value: make([]byte, max(size, 0))}).Revision)
					sizes[key] = size
				}
			}
			r.record(Tenant{Name: "blue", InUse: true})
			change(20)
			m, stop := r.startMeter()
			defer stop()
			change(20)
			m.countAgain(m.lastApplied())
			change(20)

			report, want := m.Report(r.Context(), "blue", last), Amount{}
			for key, size := range sizes {
				if size != absent {
					want = Amount{want.Objects + 1, want.Bytes + int64(len(key)+size)}
				}
				require.Equal(r, size == 40<<10, m.SizeOf(key) == 40<<10, key)
			}
			require.Equal(r, want, report.Amount, seed)

			time.Sleep(3 * reportPeriod)
			stored, err := r.store.Get(r.Context(), table.UsagePrefix+"blue")
			require.NoError(r, err)
			require.Equal(r, want, DecodeReport(stored.Value).Amount, seed)
		})
	}
}

func (m *Meter) lastApplied() revision.Revision {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.applied
}

func TestQuotaFollowsTheRecord(t *testing.T) {
	simulate(t, func(r replica) {
		m, stop := r.startMeter()
		defer stop()
		for own, want := range map[int64]int64{0: 1 << 20, 5000: 5000, Unlimited: 0} {
			r.record(Tenant{Name: "blue", InUse: true, Quota: Quota{Bytes: own}})
			time.Sleep(time.Second)
			m.NoteTenant(Tenant{Name: "blue", InUse: true, Quota: Quota{Bytes: 1}, Written: 1})
			require.Equal(r, want, m.Report(r.Context(), "blue", 0).Quota.Bytes, "an older record changes nothing")
		}
	})
}

func TestAccountIsFreedWhenItsTenantGoes(t *testing.T) {
	simulate(t, func(r replica) {
		m, stop := r.startMeter()
		defer stop()
		r.write(table.Write{Key: "/gone/key"})
		for _, name := range []string{"stays", "gone"} {
			r.record(Tenant{Name: name, InUse: true})
		}
		m.Account("never-added")
		time.Sleep(reportPeriod)
		r.record(Tenant{Name: "gone"})
		time.Sleep(3 * reportPeriod)
		m.mu.Lock()
		require.Len(r, m.accounts, 1)
		require.Contains(r, m.accounts, "stays")
		m.mu.Unlock()

		r.record(Tenant{Name: "gone", InUse: true})
		require.EqualValues(r, 1, m.Report(r.Context(), "gone", 0).Objects, "one that returns is counted again")
		r.write(table.Write{Key: "/gone/another"})
		time.Sleep(3 * reportPeriod)
		stored, err := r.store.Get(r.Context(), table.UsagePrefix+"gone")
		require.NoError(r, err)
		require.EqualValues(r, 2, DecodeReport(stored.Value).Objects, "and its old report is replaced")
	})
}

func TestWritesOfOtherReplicasUseUpTheRate(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		account := NewAccount("/blue/", Quota{WritesPerSecond: 10})
		for range 30 {
			account.Apply(&table.Change{Kind: table.Created, Key: "/blue/pods/shop/web"})
		}
		// Three seconds' writes at once are paid back before the next is let in.
		time.Sleep(2 * time.Second)
		_, err := account.BeginPut("/blue/pods/shop/web")
		require.ErrorIs(t, err, ErrTooFast)
		time.Sleep(200 * time.Millisecond)
		_, err = account.BeginPut("/blue/pods/shop/web")
		require.NoError(t, err)
	})
}

func TestSmallUpdatesMayAddATenthPastTheQuota(t *testing.T) {
	const quota = 1 << 20
	var full space
	require.True(t, full.admits(quota-10, 10, quota, false))
	require.False(t, full.admits(quota, 1, quota, false), "a create")
	require.False(t, full.admits(quota, 4<<10+1, quota, true), "a large update")
	require.True(t, full.admits(quota, 4<<10, quota, true))
	require.False(t, full.admits(quota+quota/10, 1, quota, true))
	require.True(t, full.admits(2*quota, -1, quota, true), "what shrinks")
}
