package test

import (
	"flag"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

var (
	scaleRate    = flag.Int("scale-rate", 1300, "lease updates a second in TestScale")
	scaleServers = flag.Int("scale-servers", 5, "apiservers in TestScale")
	scaleTime    = flag.Duration("scale-time", 2*time.Second, "virtual time for which TestScale updates")
)

// production has the timings that have been reported of Spanner. It has no limit on CPU or throughput.
var production = fakespanner.Config{
	Seed: 1, ReadLatency: 4 * time.Millisecond, CommitLatency: 12 * time.Millisecond, StreamDelay: 30 * time.Millisecond,
	Partitions: fakespanner.MaxPartitions,
}

// delays is safe for concurrent use.
type delays struct {
	mu     sync.Mutex
	values []time.Duration
}

func (d *delays) add(delay time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.values = append(d.values, delay)
}

func (d *delays) count() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.values)
}

func (d *delays) percentile(p int) time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Sorted(slices.Values(d.values))[(len(d.values)-1)*p/100].Round(time.Millisecond)
}

// leaseLoad sends updates on a schedule, whether or not earlier ones have returned.
// Each names its lease's cached object, as an apiserver does.
type leaseLoad struct {
	t       *testing.T
	servers []simulatedServer
	began   time.Time
	// idle has the leases that no update is in flight for.
	idle                    chan *example.Pod
	writes, refused, events delays
	calls                   sync.WaitGroup
}

func (l *leaseLoad) fill(leases int) {
	l.idle = make(chan *example.Pod, leases)
	pods.Fill(l.t, l.servers[0].kv, prefix, leases, "")
	for _, lease := range pods.List(l.t, l.servers[0]).Items {
		l.idle <- &lease
	}
	time.Sleep(time.Second)
	l.began = time.Now()
}

func (l *leaseLoad) renew(server storage.Interface, lease *example.Pod) {
	sent, renewed := time.Now(), &example.Pod{}
	stamped := pods.Pod(lease.Name, strconv.FormatInt(int64(sent.Sub(l.began)), 10))
	err := server.GuaranteedUpdate(l.t.Context(), pods.Key(lease.Name), renewed, false, nil, pods.ReplaceWith(stamped, 0), lease)
	if apierrors.IsTooManyRequests(err) {
		l.refused.add(time.Since(sent))
		l.idle <- lease
	} else if assert.NoError(l.t, err) {
		l.writes.add(time.Since(sent))
		l.idle <- renewed
	}
}

// follow measures from the moment that each write was sent.
func (l *leaseLoad) follow(w watch.Interface) {
	for event := range w.ResultChan() {
		if !assert.Equal(l.t, watch.Modified, event.Type, "got %v", event.Object) {
			return
		}
		sent, err := strconv.ParseInt(event.Object.(*example.Pod).Spec.Hostname, 10, 64)
		assert.NoError(l.t, err)
		l.events.add(time.Since(l.began) - time.Duration(sent))
	}
}

// run returns the writes in flight at the end of each second.
func (l *leaseLoad) run(rate int, length time.Duration) (backlog []int) {
	sent := 0
	for millisecond := 1; millisecond <= int(length.Milliseconds()); millisecond++ {
		for ; sent < rate*millisecond/1000; sent++ {
			server, lease := l.servers[sent%len(l.servers)], <-l.idle
			l.calls.Go(func() { l.renew(server, lease) })
		}
		if time.Sleep(time.Millisecond); millisecond%1000 == 0 {
			backlog = append(backlog, cap(l.idle)-len(l.idle))
		}
	}
	l.calls.Wait()
	return backlog
}

// TestScale is in virtual time, so its figures do not depend on the machine.
// `make scale` runs it at the rates in docs/performance.md.
func TestScale(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sim, load := newSimulated(t, production), &leaseLoad{t: t}
		for range *scaleServers {
			load.servers = append(load.servers, sim.start(spannerstore.Config{}, tuning.Tuning{}))
		}
		// There are more leases than can be queued, so that the schedule never waits for one.
		load.fill(min(*scaleRate*2, *scaleServers*11_000))
		for _, server := range load.servers {
			current, err := server.GetCurrentResourceVersion(t.Context())
			require.NoError(t, err)
			go load.follow(pods.Watch(t, server, pods.Everything(fmt.Sprint(current))))
		}
		backlog := load.run(*scaleRate, *scaleTime)
		took := time.Since(load.began)
		testkit.Eventually(t, "every watcher has every write", func() bool { return load.events.count() == len(load.servers)*load.writes.count() })

		repairs := testkit.Counted(t, sim.metrics().Repairs)
		t.Logf("simulated: %d/s offered to %d servers, %.0f/s written, %d refused; write p50 %s, p99 %s; watch p50 %s, p99 %s; "+
			"%d aborts, %d repairs; in flight each second %v", *scaleRate, len(load.servers), float64(load.writes.count())/took.Seconds(),
			load.refused.count(), load.writes.percentile(50), load.writes.percentile(99), load.events.percentile(50), load.events.percentile(99),
			sim.spanner.Stats().Aborts, repairs, backlog)
		assert.LessOrEqual(t, load.writes.percentile(99), 100*time.Millisecond)
		assert.LessOrEqual(t, load.events.percentile(99), 250*time.Millisecond)
		assert.Zero(t, repairs+load.refused.count())
		assert.Less(t, slices.Max(backlog), *scaleRate/10, "more than 100 ms of writes are in flight")
	})
}

func TestOverloadIsRefusedAtOnceAndHarmsNoAcceptedWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const queueLimit, offered = 10_000, 10_500
		sim := newSimulated(t, production)
		server := sim.start(spannerstore.Config{}, tuning.Tuning{})
		server.client.Freeze(time.Second)
		var refused delays
		accepted := make([]string, offered)
		var writers sync.WaitGroup
		for i := range offered {
			writers.Go(func() {
				sent, name := time.Now(), pods.NumberedName(i)
				err := server.Create(t.Context(), pods.Key(name), pods.Pod(name, name), nil, 0)
				if apierrors.IsTooManyRequests(err) {
					refused.add(time.Since(sent))
				} else if assert.NoError(t, err) {
					accepted[i] = name + "=" + name
				}
			})
		}
		writers.Wait()
		accepted = slices.DeleteFunc(accepted, func(text string) bool { return text == "" })
		require.GreaterOrEqual(t, len(accepted), queueLimit)
		require.Positive(t, refused.count())
		require.Zero(t, refused.percentile(100))
		require.Equal(t, refused.count(), testkit.Counted(t, sim.metrics().RefusedWrites))
		var stored []string
		for _, pod := range pods.List(t, server).Items {
			stored = append(stored, pods.Describe(&pod))
		}
		require.Equal(t, accepted, stored, "exactly the accepted writes are applied")
		pods.Create(t, server, "afterwards", "")
	})
}
