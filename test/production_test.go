package test

import (
	"context"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/component-base/metrics/testutil"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakeserver"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

// These tests run what production runs: the real client and this library's adapter,
// following the stream with four committers. Only Spanner is the fake, behind its gRPC API.

// asOmni is how a backend is told that it does not have the emulator's limits.
func asOmni(config spannerstore.Config, endpoint string) spannerstore.Config {
	config.Connection = spannerstore.Connection{Endpoint: endpoint, Omni: true, PlainText: true}
	return config
}

func inProduction(t *testing.T, partitions int, run func(*testing.T, *simulated)) {
	t.Helper()
	config := fakespanner.Production
	config.Partitions = partitions
	inSimulation(t, config, func(t *testing.T, sim *simulated) {
		sim.useNetwork()
		run(t, sim)
	})
}

func (s *simulated) open(database string) server {
	return s.start(spannerstore.Config{Database: database}, tuning.Tuning{}).server
}

// startBeside returns a server that the network's faults do not touch.
func (s *simulated) startBeside() simulatedServer {
	network := s.network
	defer func() { s.network = network }()
	s.network = nil
	return s.start(spannerstore.Config{}, tuning.Tuning{})
}

// requests keeps a server busy with gets and writes, as an apiserver's clients do.
type requests struct {
	mu sync.Mutex
	// sent has each request's start, and prompt whether it succeeded within 200 ms.
	sent   []time.Time
	prompt []bool
}

func keepRequesting(t *testing.T, s server, pause time.Duration) (r *requests, stop func()) {
	r = &requests{}
	var calls sync.WaitGroup
	serial := 0
	stopSending := repeat(pause, func() {
		serial++
		name, write := pods.NumberedName(serial), serial%2 == 0
		calls.Go(func() {
			ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
			defer cancel()
			sent := time.Now()
			var err error
			if write {
				err = s.Create(ctx, pods.Key(name), pods.Pod(name, ""), nil, 0)
			} else {
				err = s.Get(ctx, pods.Key(name), storage.GetOptions{IgnoreNotFound: true}, &example.Pod{})
			}
			r.mu.Lock()
			defer r.mu.Unlock()
			r.sent, r.prompt = append(r.sent, sent), append(r.prompt, err == nil && time.Since(sent) < 200*ms)
		})
	})
	return r, func() { stopSending(); calls.Wait() }
}

// lastTrouble returns how long after since the last request was sent that failed or was slow, and how many were.
func (r *requests) lastTrouble(since time.Time) (after time.Duration, troubled int) {
	for i, sent := range r.sent {
		if !r.prompt[i] {
			after, troubled = max(after, sent.Sub(since)), troubled+1
		}
	}
	return after, troubled
}

func TestSilentConnectionsAreReplaced(t *testing.T) {
	testkit.QuietLogs(t)
	for name, c := range map[string]struct {
		first, count int
		within       time.Duration
	}{"one": {0, 1, 2 * time.Second}, "another": {2, 1, 2 * time.Second}, "the stream's": {4, 1, 0}, "all": {0, 5, 10 * time.Second}} {
		t.Run(name, func(t *testing.T) {
			inProduction(t, 4, func(t *testing.T, p *simulated) {
				s := p.open(p.database)
				time.Sleep(time.Second)
				connections := p.network.Connections()
				require.Len(t, connections, 5, "four for calls, and one for the stream")
				w := pods.Watch(t, pods.NewStore(t, s.backend, "/other"), pods.Everything(pods.List(t, s).ResourceVersion))
				requests, stop := keepRequesting(t, s, 20*ms)
				time.Sleep(time.Second)

				silenced := time.Now()
				for _, connection := range connections[c.first:][:c.count] {
					connection.Silence()
				}
				time.Sleep(30 * time.Second)
				stop()
				after, troubled := requests.lastTrouble(silenced)
				t.Logf("%d of %d requests failed or were slow, the last of them sent after %s", troubled, len(requests.sent), after)
				require.LessOrEqual(t, after, c.within)
				require.Equal(t, c.within > 0, troubled > 0)

				streamed := p.counted(p.metrics().StreamedCommits)
				pods.RequireEvents(t, w, pods.LifeOf(t, pods.NewStore(t, p.startBeside().backend, "/other"), "a"))
				require.Greater(t, p.counted(p.metrics().StreamedCommits), streamed, "the stream is not back")
				require.Len(t, p.network.Connections(), 5)
			})
		})
	}
}

func TestIdleConnectionsAreKept(t *testing.T) {
	inProduction(t, 1, func(t *testing.T, p *simulated) {
		p.open(p.database)
		time.Sleep(time.Second)
		before := p.network.Connections()
		// The server hangs up on a client that pings too often.
		time.Sleep(10 * time.Minute)
		require.Equal(t, before, p.network.Connections())
	})
}

func TestWritesDoNotQueueBehindAThousandPartitions(t *testing.T) {
	inProduction(t, 1000, func(t *testing.T, p *simulated) {
		s := p.open(p.database)
		time.Sleep(2 * time.Second)
		partitions, err := testutil.GetGaugeMetricValue(p.metrics().Partitions)
		require.NoError(t, err)
		require.EqualValues(t, 1000, partitions)
		require.Len(t, p.network.Connections(), 4+12)

		w := pods.Watch(t, s, pods.Everything("1"))
		requests, stop := keepRequesting(t, s, 10*ms)
		time.Sleep(time.Second)
		stop()
		_, troubled := requests.lastTrouble(time.Now())
		require.Zero(t, troubled)
		require.Equal(t, watch.Added, pods.NextEvent(t, w).Type)
		require.Zero(t, p.counted(p.metrics().StreamErrors))
	})
}

func TestLostSessionOrDisabledKeyIsNoReasonToListAgain(t *testing.T) {
	testkit.QuietLogs(t)
	for name, fault := range map[string]func(*simulated) (end func()){
		"lost session": func(p *simulated) func() { p.network.LoseSessions(p.database); return func() {} },
		"disabled key": func(p *simulated) func() {
			p.network.Refuse(fakeserver.ErrKeyDisabled)
			return func() { time.Sleep(time.Minute); p.network.Refuse(nil) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			inProduction(t, 2, func(t *testing.T, p *simulated) {
				s, other := p.open(p.database), p.startBeside()
				first := pods.Create(t, s, "a", "")
				w := pods.Watch(t, s, pods.Everything(first.ResourceVersion))
				snapshot, err := s.kv.Latest(t.Context())
				require.NoError(t, err)
				time.Sleep(time.Second)

				end := fault(p)
				_, err = snapshot.Pages(table.Prefix(prefix)).Next(t.Context(), 0, table.PageBytes)
				require.Error(t, err)
				require.NotErrorIs(t, err, table.ErrHistoryGone)
				missed := pods.LifeOf(t, other, "meanwhile")
				end()
				ended := time.Now()
				pods.RequireEvents(t, w, append(missed, pods.LifeOf(t, s, "afterwards")...))
				require.Less(t, time.Since(ended), 5*time.Second)
				require.Zero(t, p.counted(p.metrics().Relists))
			})
		})
	}
}

func TestExpiredVersionsAre410(t *testing.T) {
	inProduction(t, 1, func(t *testing.T, p *simulated) {
		_, err := p.open(p.database).kv.HeadsAt(t.Context(), p.spanner.Horizon().Add(-time.Second))
		require.ErrorIs(t, err, table.ErrVersionsExpired)
	})
}

func TestDatabaseThatIsCreatedAgainMakesClientsListAgain(t *testing.T) {
	for name, commits := range map[string]int{"empty": 0, "further along every lane": 5} {
		t.Run(name, func(t *testing.T) {
			logged := captureLogs(t)
			inProduction(t, 2, func(t *testing.T, p *simulated) {
				servers := []server{p.open(p.database), p.open(p.database)}
				old := pods.Create(t, servers[0], "old", "")
				var watches []watch.Interface
				for _, s := range servers {
					watches = append(watches, pods.Watch(t, s, pods.Everything(old.ResourceVersion)))
				}
				time.Sleep(time.Second)
				p.network.Drop(p.database)
				time.Sleep(20 * time.Second)
				require.ErrorContains(t, servers[0].backend.Ready(t.Context()), "not found")

				p.spanner = fakespanner.New(fakespanner.Production)
				if commits > 0 {
					p.startBeside().backend.Close()
					for lane := range revision.Lanes {
						p.spanner.WriteExternally(table.Mutation{Key: table.LaneKey(lane), Value: table.EncodeNumber(int64(commits)), Position: revision.Position(lane, 0)})
					}
				}
				p.network.Create(p.spanner, p.database)
				for _, w := range watches {
					pods.RequireEnd(t, w, http.StatusGone)
				}
				time.Sleep(5 * time.Second)
				for _, s := range servers {
					require.NoError(t, s.backend.Ready(t.Context()))
					pods.RequireEnd(t, pods.Watch(t, s, pods.Everything(old.ResourceVersion)), http.StatusGone)
					list := pods.List(t, s)
					require.Empty(t, list.Items)
					pods.RequireEvents(t, pods.Watch(t, s, pods.Everything(list.ResourceVersion)), pods.LifeOf(t, servers[0], "new"))
				}
				require.Equal(t, len(servers), strings.Count(logged.String(), `list again database="`+p.database+`" reason="the database has been replaced by another"`))
				require.GreaterOrEqual(t, p.counted(p.metrics().Relists), len(servers))

				// With the five seconds above: the longest pause between tries of the stream, and two short ones.
				time.Sleep(30 * time.Second)
				streamed := p.counted(p.metrics().StreamedCommits)
				pods.LifeOf(t, servers[0], "streamed")
				time.Sleep(time.Second)
				require.Greater(t, p.counted(p.metrics().StreamedCommits), streamed, "the new stream is not followed")
			})
		})
	}
}

func TestProjectNumberIsNoRestore(t *testing.T) {
	inProduction(t, 1, func(t *testing.T, p *simulated) {
		byNumber, elsewhere := strings.Replace(p.database, "test-project", "123456789012", 1), strings.Replace(p.database, "test-project", "other-project", 1)
		p.network.Create(p.spanner, byNumber, elsewhere)
		w := pods.Watch(t, p.open(p.database), pods.Everything("1"))
		pods.RequireEvents(t, w, pods.LifeOf(t, p.open(byNumber), "a"))
		pods.RequireEvents(t, w, pods.LifeOf(t, p.open(p.database), "b"))
		require.Zero(t, p.spanner.LastWritten(table.ResetKey))

		p.open(elsewhere)
		pods.RequireEnd(t, w, http.StatusGone)
	})
}

func TestCommitWithNoTimestampIsNotAcknowledged(t *testing.T) {
	testkit.QuietLogs(t)
	inProduction(t, 1, func(t *testing.T, sim *simulated) {
		s := sim.open(sim.database)
		pods.Create(t, s, "first", "")
		sim.network.DeferCommits(true)
		err := s.Create(t.Context(), pods.Key("second"), pods.Pod("second", ""), nil, 0)
		require.ErrorIs(t, err, spannerstore.ErrUnknownOutcome)
		sim.network.DeferCommits(false)
		require.Len(t, pods.List(t, s).Items, 1)
	})
}

func TestReadsThatSucceedAreNotCancelled(t *testing.T) {
	inProduction(t, 1, func(t *testing.T, sim *simulated) {
		_, stop := keepRequesting(t, sim.open(sim.database), 10*ms)
		time.Sleep(2 * time.Second)
		stop()
		require.Greater(t, sim.spanner.Traffic().Calls["get"], int64(50))
		require.Zero(t, sim.network.Stats().CancelledAnswers)
	})
}
