package test

import (
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

// writeHistory makes so many commits of one object each, under a path prefix.
func writeHistory(t *testing.T, on simulatedServer, group string, commits, bytes int) (revisions []string) {
	s := pods.NewStore(t, on.backend, group)
	for i := range commits {
		revisions = append(revisions, pods.Create(t, s, pods.NumberedName(i), strings.Repeat("x", bytes)).ResourceVersion)
	}
	return revisions
}

// startLater returns a server that has no history in memory.
func (s *simulated) startLater(config spannerstore.Config, tuned tuning.Tuning) simulatedServer {
	time.Sleep(time.Second)
	return s.start(config, tuned)
}

// deleteInOneCommit does what release 06e2949 did, which did not count old values. The lane must be unused.
func deleteInOneCommit(sim *simulated, lane int, keys []string) {
	mutations := []table.Mutation{{
		Key: table.LaneKey(lane), Value: table.EncodeNumber(1), Position: revision.Position(lane, len(keys)-1), Manifest: table.EncodeManifest(keys),
	}}
	for _, key := range keys {
		mutations = append(mutations, table.Mutation{Key: key, Delete: true})
	}
	sim.spanner.WriteExternally(mutations...)
}

func TestCommitOfAnySizeIsCrossed(t *testing.T) {
	const objects, bytes = 12, 1_000_000
	testkit.QuietLogs(t)
	for name, c := range map[string]struct {
		faults    fakespanner.Faults
		bandwidth int64
		// live has the feed meet the commit as it catches up, in place of a replay.
		live bool
	}{
		"by a replay of the stream":                           {bandwidth: 100e6},
		"by a replay of direct reads":                         {bandwidth: 100e6, faults: fakespanner.Faults{RefuseStream: 1}},
		"by the feed":                                         {bandwidth: 100e6, live: true},
		"by the feed, when it takes longer than a window may": {bandwidth: 1e6, live: true},
	} {
		t.Run(name, func(t *testing.T) {
			config := fakespanner.Production
			config.Partitions, config.Bandwidth = 1, c.bandwidth
			inSimulation(t, config, func(t *testing.T, sim *simulated) {
				first := sim.start(spannerstore.Config{}, tuning.Tuning{})
				keys := pods.Fill(t, first.kv, prefix, objects, strings.Repeat("x", bytes))
				from := writeHistory(t, first, "/before", 20, 10)[0]
				sim.spanner.SetFaults(c.faults)
				var later simulatedServer
				if c.live {
					later = sim.startLater(spannerstore.Config{}, tuning.Tuning{Feed: feed.Options{PendingBytes: 1 << 20}})
					from = pods.List(t, pods.NewStore(t, later.backend, "/before")).ResourceVersion
				}
				heads, err := first.kv.Heads(t.Context())
				require.NoError(t, err)
				deleteInOneCommit(sim, slices.Index(heads.Lanes[:], table.Head{}), keys)
				if first.backend.Close(); !c.live {
					later = sim.startLater(spannerstore.Config{}, tuning.Tuning{})
				}

				w := pods.Watch(t, later, pods.Everything(from))
				for range objects {
					event := pods.NextEvent(t, w)
					require.Equal(t, watch.Deleted, event.Type, "got %v", event.Object)
				}
				t.Logf("%d bytes were read", historyRead(later.client))
				require.Less(t, historyRead(later.client), int64(5*objects*bytes))
			})
		})
	}
}

// resume starts watches of Events, which nobody has written, and returns how long the last took to get the next one.
func resume(t *testing.T, on simulatedServer, from []string) time.Duration {
	events, started := pods.NewStore(t, on.backend, "/events"), time.Now()
	var watches []watch.Interface
	for _, resourceVersion := range from {
		watches = append(watches, pods.Watch(t, events, pods.Everything(resourceVersion)))
		time.Sleep(ms)
	}
	next := pods.Create(t, events, "next", "")
	for _, w := range watches {
		pods.RequireEvent(t, w, watch.Added, next)
	}
	return time.Since(started)
}

func TestResumingWatchesShareTheirReading(t *testing.T) {
	const watches, writes = 300, 500
	for name, c := range map[string]struct {
		historyBytes int64
		spread       bool
	}{
		"from one revision":                     {},
		"from many":                             {spread: true},
		"from one, with more than can be kept":  {historyBytes: 2 << 20},
		"from many, with more than can be kept": {historyBytes: 2 << 20, spread: true},
	} {
		t.Run(name, func(t *testing.T) {
			read := func(watches int) (bytes int64) {
				config := fakespanner.Production
				config.Partitions = 8
				inSimulation(t, config, func(t *testing.T, sim *simulated) {
					revisions := writeHistory(t, sim.start(spannerstore.Config{}, tuning.Tuning{}), prefix, writes, 2500)
					later, from := sim.startLater(spannerstore.Config{HistoryBytes: c.historyBytes}, tuning.Tuning{}), slices.Repeat(revisions[:1], watches)
					for i := 1; i < watches && c.spread; i++ {
						from[i] = revisions[i*37%writes]
					}
					took := resume(t, later, from)
					bytes = historyRead(later.client)
					t.Logf("%d watches read %d bytes, and had caught up after %s", watches, bytes, took)
					require.Less(t, took, 30*time.Second)
				})
				return bytes
			}
			require.LessOrEqual(t, read(watches), 3*read(1))
		})
	}
}

// The stream is so slow here that no client's replay can finish.
func TestNothingWaitsForAWatchThatCannotCatchUp(t *testing.T) {
	testkit.QuietLogs(t)
	config := fakespanner.Production
	config.Partitions, config.Bandwidth = 1, 200e3
	inSimulation(t, config, func(t *testing.T, sim *simulated) {
		writer := sim.start(spannerstore.Config{}, tuning.Tuning{})
		long := writeHistory(t, writer, "/long", 100, 100_000)
		created := pods.LifeOf(t, writer, "recent")
		later := sim.startLater(spannerstore.Config{}, tuning.Tuning{Feed: feed.Options{PendingBytes: 1}})
		started := time.Now()
		hopeless := pods.Watch(t, later, pods.Everything(long[0]))
		time.Sleep(time.Second)

		cache := pods.Everything(long[len(long)-1])
		cache.ProgressNotify = true
		asked := time.Now()
		w := pods.Watch(t, later, cache)
		pods.RequireEvents(t, w, created)
		// With no room for pending commits, the feed has to catch up for each.
		pods.RequireEvents(t, w, pods.LifeOf(t, writer, "live"))
		require.Less(t, time.Since(asked), 2*time.Second, "the watch cache or the feed waited for the client")

		pods.RequireEnd(t, hopeless, http.StatusGone)
		require.Less(t, time.Since(started), 30*time.Second)
	})
}

func TestWindowEndsOnceItHasNoGaps(t *testing.T) {
	inSimulation(t, fakespanner.Production, func(t *testing.T, sim *simulated) {
		writer := sim.start(spannerstore.Config{}, tuning.Tuning{})
		events := pods.LifeOf(t, writer, "a")
		sim.directReadDelay = testkit.Forever
		later := sim.startLater(spannerstore.Config{}, tuning.Tuning{})
		// This one has none of the records.
		sim.spanner.Stall(5, time.Hour)
		started := time.Now()
		pods.RequireEvents(t, pods.Watch(t, later, pods.Everything("1")), events)
		require.Less(t, time.Since(started), 100*ms)
	})
}

func TestWindowShrinksAfterATimeout(t *testing.T) {
	config := fakespanner.Production
	config.Partitions, config.Bandwidth = 1, 100e3
	inSimulation(t, config, func(t *testing.T, sim *simulated) {
		// The first window would take 13 s.
		revisions := writeHistory(t, sim.start(spannerstore.Config{}, tuning.Tuning{}), prefix, 50, 20_000)
		sim.directReadDelay = testkit.Forever
		w := pods.Watch(t, sim.startLater(spannerstore.Config{}, tuning.Tuning{}), pods.Everything(revisions[0]))
		require.Equal(t, revisions[1], pods.VersionOf(pods.RevisionOf(pods.NextEvent(t, w).Object)))
	})
}

func TestReplayStopsAtTheCompactionFloor(t *testing.T) {
	inSimulation(t, fakespanner.Production, func(t *testing.T, sim *simulated) {
		writer := sim.start(spannerstore.Config{}, tuning.Tuning{})
		revisions := writeHistory(t, writer, prefix, 100, 10)
		w := pods.Watch(t, sim.startLater(spannerstore.Config{}, tuning.Tuning{}), pods.Everything(revisions[0]))
		time.Sleep(time.Second)
		require.NoError(t, writer.backend.Compact(t.Context(), int64(pods.ParseVersion(revisions[90]))))
		time.Sleep(time.Second)

		event, next := pods.NextEvent(t, w), 1
		for ; event.Type == watch.Added; event, next = pods.NextEvent(t, w), next+1 {
			require.Equal(t, revisions[next], pods.VersionOf(pods.RevisionOf(event.Object)))
		}
		require.Less(t, next, 90)
		pods.RequireLast(t, w, event, http.StatusGone)
	})
}

func TestUnreadWatchesOfThePastStayUnderTheCap(t *testing.T) {
	const watches, objects, bytes = 100, 200, 30 << 10
	for name, start := range map[string]func(revisions []string, i int) string{
		"from one old revision": func(revisions []string, _ int) string { return revisions[0] },
		"from many":             func(revisions []string, i int) string { return revisions[i*objects/watches/2] },
		"with initial events":   func([]string, int) string { return "" },
	} {
		t.Run(name, func(t *testing.T) {
			// The emulator keeps the data in another process, so the heap contains only the backend.
			testkit.UseOwnEmulator(t)
			config := spannerstore.Config{Database: spannertest.NewDatabase(t)}
			writer := open(t, config, tuning.Tuning{})
			pods.Fill(t, writer.kv, prefix, objects, strings.Repeat("x", bytes))
			var revisions []string
			for _, pod := range pods.List(t, writer).Items {
				revisions = append(revisions, pod.ResourceVersion)
			}
			writer.backend.Close()

			later, before := open(t, config, tuning.Tuning{}), testkit.LiveHeap()
			for i := range watches {
				w := pods.Watch(t, later, pods.Everything(start(revisions, i)))
				testkit.Eventually(t, "the watch is blocked", func() bool { return len(w.ResultChan()) == cap(w.ResultChan()) })
			}
			grown := testkit.LiveHeap() - before
			t.Logf("the live heap grew by %d MiB", grown>>20)
			require.Less(t, grown, int64(spannerstore.DefaultHistoryBytes))
		})
	}
}

func TestBulkDeleteDelaysNoLease(t *testing.T) {
	config := fakespanner.Production
	config.Partitions = 4
	inSimulation(t, config, func(t *testing.T, sim *simulated) {
		load := newLeaseLoad(sim, 100, 2, 2)
		// The objects share one value, so that the test needs little memory.
		value, bulk := pods.Encode(t, "large", strings.Repeat("x", 1_400_000)), pods.NewStore(t, load.servers[0].backend, "/bulk")
		for i := range 100 {
			_, err := load.servers[0].kv.Write(t.Context(), table.Write{Key: "/bulk" + pods.Key(pods.NumberedName(i)), Value: value})
			require.NoError(t, err)
		}
		time.Sleep(time.Second)
		var deletes sync.WaitGroup
		for i := range 100 {
			deletes.Go(func() { pods.Remove(t, bulk, pods.NumberedName(i)) })
		}
		load.run(3 * time.Second)
		deletes.Wait()
		t.Logf("lease write %s; watch %s; the largest commit had %d bytes", &load.writes, &load.events, sim.spanner.Stats().LargestCommit)
		require.LessOrEqual(t, load.writes.percentile(100), 150*ms)
		require.LessOrEqual(t, load.events.percentile(100), 400*ms)
	})
}
