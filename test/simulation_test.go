package test

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/checker"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

const simulationSeeds = 200

var onlySeed = flag.Uint64("seed", 0, "run the simulation with this seed alone")

// soakTime is how long `make soak` wants the randomized tests to go on, or zero.
func soakTime(t *testing.T) time.Duration {
	duration, err := time.ParseDuration(cmp.Or(os.Getenv("SPANNERSTORE_SOAK"), "0s"))
	require.NoError(t, err, "SPANNERSTORE_SOAK")
	return duration
}

// simulated is real backends on the model, inside a synctest bubble.
type simulated struct {
	t       *testing.T
	seed    uint64
	spanner *fakespanner.Spanner
	// database labels the metrics.
	database string
	started  uint64
}

var simulations atomic.Int64

func newSimulated(t *testing.T, config fakespanner.Config) *simulated {
	return &simulated{t: t, seed: config.Seed, database: fmt.Sprint("projects/test-project/instances/fake/databases/simulated-", simulations.Add(1)), spanner: fakespanner.New(config)}
}

func (s *simulated) metrics() *metrics.Set { return metrics.For(s.database) }

type simulatedServer struct {
	server
	client *fakespanner.Client
}

func (s *simulated) tryStart(config spannerstore.Config, tuned tuning.Tuning) (simulatedServer, error) {
	s.started++
	config.Database, config.Poller = s.database, cmp.Or(config.Poller, spannerstore.PollerFollow)
	client := s.spanner.Connect(strconv.FormatUint(s.started, 10))
	tuned.Client, tuned.KV = client, kv.Options{Transactions: kv.ProductionTransactions, Seed: s.seed<<8 + s.started}
	opened, err := tryOpen(s.t, config, tuned)
	return simulatedServer{opened, client}, err
}

func (s *simulated) start(config spannerstore.Config, tuned tuning.Tuning) simulatedServer {
	server, err := s.tryStart(config, tuned)
	require.NoError(s.t, err)
	return server
}

// truth comes from the model, not from the code under test.
func (s *simulated) truth(on simulatedServer) checker.Truth {
	state, err := on.kv.Heads(s.t.Context())
	require.NoError(s.t, err)
	return truthOf(s.t, s.spanner.Log(), max(state.Floor, s.spanner.Horizon().Last()))
}

func TestSimulation(t *testing.T) {
	if *onlySeed != 0 {
		synctest.Test(t, func(t *testing.T) { simulate(t, *onlySeed) })
		return
	}
	testkit.QuietLogs(t)
	first, deadline := uint64(1), time.Now().Add(soakTime(t))
	if soakTime(t) > 0 {
		first = uint64(time.Now().Unix()) * 1e6
	}
	var (
		mu      sync.Mutex
		total   fakespanner.Stats
		running errgroup.Group
	)
	// A world keeps only one core busy.
	running.SetLimit(runtime.GOMAXPROCS(0))
	seeds := uint64(0)
	for ; !t.Failed() && (seeds < simulationSeeds || time.Now().Before(deadline)); seeds++ {
		seed := first + seeds
		running.Go(func() error {
			var stats fakespanner.Stats
			if !t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) { stats = simulate(t, seed) })
			}) {
				return fmt.Errorf("replay it with: go test -run 'TestSimulation$' ./test -seed=%d", seed)
			}
			mu.Lock()
			defer mu.Unlock()
			total = total.Plus(stats)
			return nil
		})
	}
	require.NoError(t, running.Wait())
	t.Logf("%d seeds from %d met %+v", seeds, first, total)
	require.Positive(t, min(total.Ties, total.Aborts, total.SpanningCommits, total.Splits, total.Merges,
		total.OmittedChildren, total.OmittedOldValues), "a hazard never occurred")
}

// simulate draws a whole world from the seed, runs it, and checks every guarantee.
func simulate(t *testing.T, seed uint64) fakespanner.Stats {
	random := rand.New(rand.NewPCG(seed, 0))
	const ms = time.Millisecond
	sim := newSimulated(t, fakespanner.Config{
		Seed: seed, ClockOffset: testkit.Pick(random, -7*time.Minute, 0, 9*time.Minute), Tick: testkit.Pick(random, 0, 5*ms, 20*ms, 40*ms),
		ReadLatency: testkit.Pick(random, 1*ms, 4*ms), CommitLatency: testkit.Pick(random, 2*ms, 12*ms), StreamDelay: testkit.Pick(random, 0, 30*ms, 200*ms),
		Retention: testkit.Pick(random, time.Hour, time.Hour, time.Hour, 3*time.Second), Partitions: testkit.Pick(random, 1, 1, 2, 3, 5, 8, 16, 64),
	})
	config := spannerstore.Config{
		Poller: testkit.Pick(random, spannerstore.PollerFollow, spannerstore.PollerFollow, spannerstore.PollerFollow, spannerstore.PollerWindow), ProgressInterval: 300 * ms,
		CompactionInterval: testkit.Pick(random, 0, 0, time.Second), HistoryBytes: testkit.Pick[int64](random, 0, 0, 4<<10, 64<<10),
	}
	var tuned tuning.Tuning
	tuned.Feed.DisableRepair = random.IntN(2) == 0
	tuned.Feed.PendingBytes, tuned.Feed.ReplayBytes = testkit.Pick[int64](random, 0, 0, 8<<10), testkit.Pick[int64](random, 0, 4<<10)
	faults := fakespanner.Faults{
		Abort: testkit.Pick(random, 0, 0.1, 0.4), LoseReply: testkit.Pick(random, 0, 0.1), LoseRequest: testkit.Pick(random, 0, 0.05),
		FailRead: testkit.Pick(random, 0, 0, 0.03), CutStream: testkit.Pick(random, 0, 0.05), OmitChildren: testkit.Pick(random, 0, 0.5),
	}
	if !tuned.Feed.DisableRepair {
		faults.DropRecord = testkit.Pick(random, 0, 0.02)
	}

	servers := make([]simulatedServer, testkit.Pick(random, 1, 2, 2, 3, 3, 4, 5, 10))
	w := &workload{t: t, seed: seed, pause: 100 * ms, writers: 6, readers: 3, stores: make([]server, len(servers))}
	for i := range servers {
		servers[i] = sim.start(config, tuned)
		w.stores[i] = servers[i].server
	}
	sim.spanner.SetFaults(faults)
	w.run(func() {
		for end := time.Now().Add(3 * time.Second); time.Now().Before(end); {
			nap(t.Context(), random, 400*ms)
			victim, span := random.IntN(len(servers)), time.Duration(random.Int64N(int64(3*time.Second)))
			switch n := random.IntN(fakespanner.MaxPartitions); random.IntN(10) {
			case 0, 1, 2:
				sim.spanner.Split(n)
			case 3, 4, 5:
				sim.spanner.Merge(n)
			case 6:
				sim.spanner.Stall(n, span)
			case 7:
				servers[victim].client.Freeze(span)
			case 8:
				servers[victim].backend.Close()
				for restarted := false; !restarted; {
					server, err := sim.tryStart(config, tuned)
					if restarted = err == nil; restarted {
						servers[victim] = server
						w.setStore(victim, server.server)
					}
				}
			}
		}
	})
	sim.spanner.SetFaults(fakespanner.Faults{})
	w.settle()
	w.check(sim.truth(servers[0]))
	stats := sim.spanner.Stats()
	require.LessOrEqual(t, stats.MostReaders, 2*len(servers), "readers of one partition")
	return stats
}
