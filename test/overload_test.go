package test

import (
	"context"
	"flag"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
)

var overloadUnits = flag.Int("overload-units", 200, "processing units of the instance in TestScaleOverload")

const (
	// seats is how many requests kube-apiserver serves at once by default. It turns the others away.
	seats = 600
	// The defaults of client-go's leader election, which has seats of its own.
	renewPeriod, renewDeadline = 2 * time.Second, 10 * time.Second
)

// demand offers updates to apiservers at any rate.
type demand struct {
	*leaseLoad
	seated []atomic.Int64
}

// phase is what a stretch of demand got.
type phase struct {
	writes        int
	calls         map[string]int64
	write, event  *delays
	callsPerWrite float64
}

func (d *demand) offer(rate float64, length time.Duration) phase {
	calls, writes, events := callsOf(d.servers...), d.writes.count(), d.events.count()
	sent := 0
	for elapsed := ms; elapsed <= length; elapsed += ms {
		for ; sent < int(rate*elapsed.Seconds()); sent++ {
			server := sent % len(d.servers)
			if d.seated[server].Load() == seats {
				continue
			}
			d.seated[server].Add(1)
			lease := <-d.idle
			d.calls.Go(func() {
				defer d.seated[server].Add(-1)
				d.renew(d.servers[server], lease)
			})
		}
		time.Sleep(ms)
	}
	got := phase{write: d.writes.since(writes), event: d.events.since(events), calls: callsOf(d.servers...)}
	got.writes = got.write.count()
	for tag := range got.calls {
		got.calls[tag] -= calls[tag]
		got.callsPerWrite += float64(got.calls[tag]) / float64(got.writes)
	}
	return got
}

func (p phase) String() string {
	return fmt.Sprintf("%d writes, %.2f calls for each %v; write %s; watch %s", p.writes, p.callsPerWrite, p.calls, p.write, p.event)
}

// lead renews a Lease as a leader does, and times each renewal.
func lead(t *testing.T, server simulatedServer, name string, renewals *delays) (stop func()) {
	config := storagebackend.Config{Prefix: prefix, Codec: pods.Codec}
	leases, destroy, err := server.backend.Create(*config.ForResource(pods.Resource), pods.New, pods.NewList, "/leases/")
	require.NoError(t, err)
	t.Cleanup(destroy)
	return repeat(renewPeriod, func() {
		sent := time.Now()
		renewed := pods.ReplaceWith(pods.Pod(name, sent.String()), 0)
		assert.NoError(t, leases.GuaranteedUpdate(context.Background(), "/leases/ns/"+name, &example.Pod{}, true, nil, renewed, nil))
		renewals.add(time.Since(sent))
	})
}

func TestScaleOverload(t *testing.T) {
	const servers, inACommit, surgeLasts = 3, 50, 30 * time.Second
	testkit.QuietLogs(t)
	config := fakespanner.Production
	config.ProcessingUnits, config.Partitions = *overloadUnits, 4
	capacity := config.WritesASecond(inACommit, servers)
	for name, reads := range map[string]bool{"writes": false, "writes and consistent lists": true} {
		t.Run(name, func(t *testing.T) {
			inSimulation(t, config, func(t *testing.T, sim *simulated) {
				d := &demand{newLeaseLoad(sim, servers*seats, servers, servers), make([]atomic.Int64, servers)}
				var renewals delays
				for i, server := range d.servers {
					defer lead(t, server, fmt.Sprint("leader-", i), &renewals)()
				}
				if reads {
					defer d.listThroughCaches(500 * ms)()
				}
				usual := capacity / 4
				d.offer(usual, 5*time.Second)
				before := d.offer(usual, 5*time.Second)
				surge := d.offer(1.5*capacity, surgeLasts)
				d.offer(usual, 10*time.Second)
				after := d.offer(usual, 5*time.Second)
				d.calls.Wait()

				useful := float64(surge.writes) / surgeLasts.Seconds() / capacity
				t.Logf("capacity %.0f writes/s, of which %.0f%% was used; %d pushbacks; a leader's renewal %s\nbefore: %s\nduring: %s\nafter: %s",
					capacity, 100*useful, sim.spanner.Stats().Pushbacks, &renewals, before, surge, after)
				assert.Greater(t, useful, 0.8)
				assert.Less(t, surge.callsPerWrite, 1.25*before.callsPerWrite)
				assert.Less(t, renewals.percentile(100), renewDeadline/2)
				assert.Zero(t, d.refused.count()+d.unknown.count())
				assert.Less(t, after.callsPerWrite, 1.25*before.callsPerWrite)
				assert.Less(t, after.event.percentile(99), before.event.percentile(99)*5/4)
				testkit.Eventually(t, "every watcher has every write", func() bool { return d.events.count() == servers*d.writes.count() })
			})
		})
	}
}
