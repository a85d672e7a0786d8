package test

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/apis/example"
	storagetesting "k8s.io/apiserver/pkg/storage/testing"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

// These tests are in virtual time, so their figures do not depend on the machine.
// `make scale` runs them for longer, and prints the figures of docs/performance.md.

var (
	scaleRate    = flag.Int("scale-rate", 1300, "lease updates a second in TestScaleThroughput")
	scaleServers = flag.Int("scale-servers", 5, "apiservers in TestScaleThroughput")
	scaleTime    = flag.Duration("scale-time", time.Second, "virtual time for which each TestScale case updates")
)

const (
	ms                      = time.Millisecond
	usualRate, usualWriters = 1000, 5
)

// usualLoad has one more server, which only watches: it has no commits of its own to hear the heads by.
func usualLoad(sim *simulated) *leaseLoad {
	return newLeaseLoad(sim, usualRate, usualWriters, usualWriters+1)
}

func TestScaleThroughput(t *testing.T) {
	inSimulation(t, fakespanner.Production, func(t *testing.T, sim *simulated) {
		load := newLeaseLoad(sim, *scaleRate, *scaleServers, *scaleServers)
		backlog := load.run(*scaleTime)
		t.Logf("%d/s to %d servers, %d refused; write %s; watch %s; in flight each second %v",
			*scaleRate, *scaleServers, load.refused.count(), &load.writes, &load.events, backlog)
		assert.LessOrEqual(t, load.writes.percentile(99), 43*ms)
		assert.LessOrEqual(t, load.events.percentile(99), 85*ms)
		assert.Zero(t, load.refused.count()+load.unknown.count())
		assert.Less(t, slices.Max(backlog), *scaleRate/10, "more than 100 ms of writes are in flight")
	})
}

func withEachStream(t *testing.T, run func(*testing.T, *simulated)) {
	testkit.QuietLogs(t)
	for _, name := range []string{"30ms", "300ms", "1s", "2s", "refused"} {
		t.Run(name, func(t *testing.T) {
			config, faults := fakespanner.Production, fakespanner.Faults{}
			if delay, err := time.ParseDuration(name); err == nil {
				config.StreamDelay = delay
			} else {
				faults.RefuseStream = 1
			}
			inSimulation(t, config, func(t *testing.T, sim *simulated) {
				sim.spanner.SetFaults(faults)
				run(t, sim)
			})
		})
	}
}

func TestScaleWatchesDoNotWaitForTheStream(t *testing.T) {
	withEachStream(t, func(t *testing.T, sim *simulated) {
		load := usualLoad(sim)
		before := callsOf(load.servers...)
		load.run(*scaleTime)
		calls := callsOf(load.servers...)
		perCommit := func(tag string) float64 {
			return float64(calls[tag]-before[tag]) / float64(calls[fakespanner.TagCommit]-before[fakespanner.TagCommit]) / float64(len(load.servers))
		}
		t.Logf("watch %s; for each commit a server makes %.3f direct reads and %.2f of the heads", &load.events, perCommit(table.DirectReadTag), perCommit("heads"))
		assert.LessOrEqual(t, load.events.percentile(99), 150*ms)
		if strings.HasSuffix(t.Name(), "/30ms") {
			assert.Less(t, perCommit(table.DirectReadTag)/2, 0.05, "the share of commits fetched, at two reads each")
		}
	})
}

func callsOf(servers ...simulatedServer) map[string]int64 {
	calls := map[string]int64{}
	for _, server := range servers {
		for tag, count := range server.client.Traffic().Calls {
			calls[tag] += count
		}
	}
	return calls
}

// listThroughCaches keeps listing an idle resource through a watch cache on each server.
func (l *leaseLoad) listThroughCaches(pause time.Duration) (stop func() *delays) {
	var lists delays
	var stops []func()
	// The cache leaves a goroutine behind for three seconds after each list.
	l.t.Cleanup(func() { time.Sleep(4 * time.Second) })
	for _, server := range l.servers {
		cache := pods.NewCache(l.t, pods.NewStore(l.t, server.backend, "/idle"), pods.Codec, pods.CacheOptions{})
		stops = append(stops, repeat(pause, func() {
			sent, list := time.Now(), &example.PodList{}
			ctx := context.WithValue(l.t.Context(), storagetesting.RecorderContextKey, "idle")
			assert.NoError(l.t, cache.GetList(ctx, "/pods/", pods.Everything(""), list))
			assert.Empty(l.t, cache.Recorder.ListRequestForKey("idle"), "the list did not come from the cache")
			lists.add(time.Since(sent))
		}))
	}
	return func() *delays {
		for _, stop := range stops {
			stop()
		}
		return &lists
	}
}

func TestScaleConsistentListsDoNotWaitForTheStream(t *testing.T) {
	withEachStream(t, func(t *testing.T, sim *simulated) {
		load := usualLoad(sim)
		stop := load.listThroughCaches(37 * ms)
		load.run(*scaleTime)
		lists := stop()
		t.Logf("list %s", lists)
		assert.LessOrEqual(t, lists.percentile(99), 80*ms)
	})
}

func TestScaleOneHungCallDelaysOnlyItsCommit(t *testing.T) {
	testkit.QuietLogs(t)
	for _, tag := range []string{fakespanner.TagBegin, fakespanner.TagCommit, "heads", table.DirectReadTag} {
		for name, where := range map[string]fakespanner.Hang{"request": fakespanner.HangRequest, "reply": fakespanner.HangReply} {
			t.Run(tag+" "+name, func(t *testing.T) {
				config := fakespanner.Production
				config.Partitions = 4
				inSimulation(t, config, func(t *testing.T, sim *simulated) {
					load := usualLoad(sim)
					stop := load.listThroughCaches(37 * ms)
					time.AfterFunc(300*ms, func() { load.servers[0].client.HangNext(tag, where) })
					// The load may go on waiting for a hung commit, with nothing more to measure.
					listed := make(chan *delays)
					time.AfterFunc(*scaleTime, func() { listed <- stop() })
					load.run(*scaleTime)
					lists := <-listed
					t.Logf("%d writes were in the commit; the longest other took %s, event %s, and list %s",
						load.unknown.count(), load.writes.percentile(100), load.events.percentile(100), lists.percentile(100))
					require.Equal(t, 1, sim.spanner.Stats().Hangs)
					assert.Equal(t, tag == fakespanner.TagCommit, load.unknown.count() > 0)
					assert.LessOrEqual(t, load.unknown.count(), 10, "more than one batch")
					assert.LessOrEqual(t, max(load.writes.percentile(100), load.events.percentile(100), lists.percentile(100)), 300*ms)
				})
			})
		}
	}
}

func TestScaleWithHeavyTails(t *testing.T) {
	testkit.QuietLogs(t)
	inSimulation(t, fakespanner.Production, func(t *testing.T, sim *simulated) {
		load := usualLoad(sim)
		sim.spanner.SetFaults(fakespanner.HeavyTails)
		// A percentile of rare events needs many of them.
		load.run(4 * *scaleTime)
		load.writes.values = append(load.writes.values, load.unknown.values...)
		t.Logf("%d calls hung; write %s; watch %s", sim.spanner.Stats().Hangs, &load.writes, &load.events)
		assert.LessOrEqual(t, load.writes.percentile(99), 150*ms)
		assert.LessOrEqual(t, load.events.percentile(99), 400*ms)
	})
}

func TestScaleThirtyServers(t *testing.T) {
	const servers = 30
	testkit.QuietLogs(t)
	inSimulation(t, fakespanner.Production, func(t *testing.T, sim *simulated) {
		load := newLeaseLoad(sim, 3000, servers, servers)
		var before []map[string]int64
		for _, server := range load.servers {
			before = append(before, callsOf(server))
		}
		aborts := sim.spanner.Stats().Aborts
		load.run(*scaleTime)
		var direct []int64
		var attempts int64
		for i, server := range load.servers {
			calls := callsOf(server)
			direct = append(direct, (calls[table.DirectReadTag]-before[i][table.DirectReadTag])*int64(time.Second)/int64(*scaleTime))
			attempts += calls[fakespanner.TagCommit] - before[i][fakespanner.TagCommit]
		}
		slices.Sort(direct)
		aborts = sim.spanner.Stats().Aborts - aborts
		t.Logf("write %s; watch %s; %.0f commits and %.0f aborts a second; direct reads a second by server %v", &load.writes, &load.events,
			float64(int(attempts)-aborts)/scaleTime.Seconds(), float64(aborts)/scaleTime.Seconds(), direct)
		assert.LessOrEqual(t, load.events.percentile(99), 300*ms)
		assert.Less(t, direct[fakespanner.MaxReaders-1], direct[servers-1]/20, "fewer than twenty servers have the stream")
	})
}

func TestScaleAFightOverOneKeySparesTheOthers(t *testing.T) {
	inSimulation(t, fakespanner.Production, func(t *testing.T, sim *simulated) {
		servers := []simulatedServer{sim.start(spannerstore.Config{}, tuning.Tuning{}), sim.start(spannerstore.Config{}, tuning.Tuning{})}
		sim.distance = 10 * ms
		far := sim.start(spannerstore.Config{}, tuning.Tuning{})
		servers = append(servers, far)
		var serial, won atomic.Int64
		write := func(on simulatedServer, name string) {
			object := pods.Pod(name, fmt.Sprint(serial.Add(1)))
			assert.NoError(t, on.GuaranteedUpdate(t.Context(), pods.Key(name), &example.Pod{}, true, nil, pods.ReplaceWith(object, 0), nil))
		}
		measure := func() *delays {
			var writes delays
			var calls sync.WaitGroup
			for i := range 2 * int(*scaleTime/(5*ms)) {
				calls.Go(func() {
					sent := time.Now()
					write(far, pods.NumberedName(i))
					writes.add(time.Since(sent))
				})
				time.Sleep(5 * ms)
			}
			calls.Wait()
			return &writes
		}

		quiet := measure()
		var fighters sync.WaitGroup
		var over atomic.Bool
		for i := range 30 {
			fighters.Go(func() {
				for ; !over.Load(); won.Add(1) {
					write(servers[i%len(servers)], "fought-over")
				}
			})
		}
		during := measure()
		over.Store(true)
		fighters.Wait()
		ratio := float64(during.percentile(50)) / float64(quiet.percentile(50))
		t.Logf("other keys on the far server: quiet %s; during the fight %s; %.2f times; %d writes of the one key", quiet, during, ratio, won.Load())
		require.Positive(t, sim.spanner.Stats().Aborts, "nobody fought")
		assert.LessOrEqual(t, ratio, 1.5)
	})
}

func TestOverloadIsRefusedAtOnceAndHarmsNoAcceptedWrite(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		const queueLimit, offered = 10_000, 10_500
		sim := newSimulated(t, fakespanner.Production)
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
