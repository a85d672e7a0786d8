package test

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/checker"
	"github.com/spannerstore/spannerstore/internal/testkit/fakeserver"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

const outageLength = 30 * time.Second

var lostReplies = map[string]error{
	"unavailable": status.Error(codes.Unavailable, "connection reset"),
	"deadline":    status.Error(codes.DeadlineExceeded, "deadline exceeded"),
	// The Spanner client runs a whole transaction again after this one, if it is allowed to.
	"reset stream": status.Error(codes.Internal, "stream terminated by RST_STREAM with error code: INTERNAL_ERROR"),
}

// faultyCluster is three backends under load, each behind a proxy of its own.
type faultyCluster struct {
	*workload
	proxies []*faultproxy.Proxy
}

// TestFaults takes one history through every fault in turn, in real time.
func TestFaults(t *testing.T) {
	testkit.QuietLogs(t)
	end := time.Now().Add(soakTime(t))
	for round := uint64(0); round == 0 || time.Now().Before(end) && !t.Failed(); round++ {
		t.Run(fmt.Sprint("emulator round ", round), func(t *testing.T) {
			testkit.UseOwnEmulator(t, append(churnFlags, "--enable_fault_injection")...)
			database := spannertest.NewDatabase(t)
			faultRound(t, round, func(i int, _ *faultproxy.Proxy) spannerstore.Config {
				return spannerstore.Config{Database: database, Poller: []spannerstore.PollerMode{spannerstore.PollerFollow, spannerstore.PollerWindow}[i%2]}
			}, func() []table.Change { return readLog(t, database) })
		})
		t.Run(fmt.Sprint("fake round ", round), func(t *testing.T) {
			server := fakeserver.Start(t)
			t.Setenv("SPANNER_EMULATOR_HOST", server.Host)
			database, fake := server.NewDatabase(t)
			faultRound(t, round, func(_ int, proxy *faultproxy.Proxy) spannerstore.Config {
				return asOmni(spannerstore.Config{Database: database}, proxy.Host)
			}, fake.Log)
		})
	}
}

func faultRound(t *testing.T, seed uint64, configure func(int, *faultproxy.Proxy) spannerstore.Config, log func() []table.Change) {
	c := &faultyCluster{workload: &workload{t: t, seed: seed, pause: 100 * time.Millisecond, writers: 4, readers: 2, largeKiB: 1}}
	c.history.SpannerTime = func() revision.Timestamp { return revision.FromTime(time.Now()) }
	created := c.history.SpannerTime()
	for i := range 3 {
		proxy := testkit.StartProxy(t)
		config := configure(i, proxy)
		config.ClientOptions, config.ProgressInterval = proxy.ClientOptions(), 300*time.Millisecond
		c.stores, c.proxies = append(c.stores, open(t, config, tuning.Tuning{})), append(c.proxies, proxy)
	}
	isCommit := func(call faultproxy.Call) bool { return call.Method == "Commit" }
	c.run(func() {
		for _, loss := range lostReplies {
			c.spoil(10, 0.4, isCommit, faultproxy.Fault{LoseReply: loss})
		}
		c.spoil(20, 0.5, isCommit, faultproxy.Fault{Refuse: status.Error(codes.Aborted, "injected abort")})
		c.spoil(100, 0.3, func(faultproxy.Call) bool { return true }, faultproxy.Fault{Delay: 150 * time.Millisecond})
		for i := range 12 {
			c.proxies[i%len(c.proxies)].Cut()
			c.awaitWrites(3)
		}
		c.outage()
	})
	c.settle(2 * testkit.Patience)
	truth := checker.Truth{Log: decodeLog(t, log()), Created: created, Keeps: time.Hour}
	require.NoError(t, c.history.Check(truth))

	metrics := c.stores[0].kv.Metrics()
	unknown, aborts := testkit.Counted(t, metrics.UnknownOutcomes), testkit.Counted(t, metrics.Aborts)
	t.Logf("%d operations, %d changes, %d lists and %d watches; %d unknown outcomes, %d aborts and %d repairs", len(c.history.Operations),
		len(truth.Log), len(c.history.Lists), len(c.history.Watches), unknown, aborts, testkit.Counted(t, metrics.Repairs))
	require.Positive(t, min(unknown, aborts))
}

// spoil returns when the fault has hit so many of the chosen calls, and writes succeed again.
func (c *faultyCluster) spoil(times int64, chance float64, chosen func(faultproxy.Call) bool, fault faultproxy.Fault) {
	var hits atomic.Int64
	for i, proxy := range c.proxies {
		random := rand.New(rand.NewPCG(c.seed, uint64(i)))
		proxy.Inject(func(call faultproxy.Call) faultproxy.Fault {
			if !chosen(call) || random.Float64() > chance {
				return faultproxy.Fault{}
			}
			hits.Add(1)
			return fault
		})
	}
	testkit.Eventually(c.t, "the fault has hit often enough", func() bool { return hits.Load() >= times })
	c.heal()
}

func (c *faultyCluster) heal() {
	for _, proxy := range c.proxies {
		proxy.Inject(nil)
	}
	c.awaitWrites(5)
}

func (c *faultyCluster) awaitWrites(count int64) {
	goal := c.applied.Load() + count
	testkit.Eventually(c.t, "writes succeed", func() bool { return c.applied.Load() >= goal })
}

// outage cuts off two backends for all its length. The third writes on at first, and then is cut off too.
func (c *faultyCluster) outage() {
	over := time.After(outageLength)
	c.proxies[0].Outage()
	c.proxies[1].Outage()
	connected := recordedClient{c.stores[2], &c.history}
	for i := range 10 {
		op := connected.put(c.t.Context(), checker.Object{Key: fmt.Sprint("n1/during-the-outage-", i)}, "a", 0)
		require.Equal(c.t, checker.Applied, op.Outcome)
	}
	c.proxies[2].Outage()
	require.Error(c.t, c.stores[0].backend.Ready(c.t.Context()))
	<-over
	c.heal()
}

// readLog walks back along each lane with Spanner's own client, and so owes nothing to the code under test.
func readLog(t *testing.T, database string) (log []table.Change) {
	client, err := spanner.NewClient(t.Context(), database)
	require.NoError(t, err)
	defer client.Close()
	type cells struct {
		Value, Manifest []byte
		CommitTime      time.Time `spanner:"commit_time"`
	}
	read := func(key string, at time.Time) (found *cells) {
		row, err := client.Single().WithTimestampBound(spanner.ReadTimestamp(at)).
			ReadRow(t.Context(), schema.Table, spanner.Key{[]byte(key)}, []string{"value", "manifest", "commit_time"})
		if errors.Is(err, spanner.ErrRowNotFound) {
			return nil
		}
		require.NoError(t, err)
		found = &cells{}
		require.NoError(t, row.ToStruct(found))
		return found
	}
	now := time.Now()
	for lane := range revision.Lanes {
		for head := read(table.LaneKey(lane), now); head != nil; {
			keys, err := table.DecodeManifest(head.Manifest)
			require.NoError(t, err)
			before := head.CommitTime.Add(-time.Microsecond)
			for slot, key := range keys {
				change := table.Change{Key: key, Kind: table.Deleted, Revision: revision.New(revision.FromTime(head.CommitTime), lane, slot)}
				if row := read(key, head.CommitTime); row != nil {
					if change.Kind, change.Value = table.Updated, row.Value; read(key, before) == nil {
						change.Kind = table.Created
					}
				}
				if strings.HasPrefix(key, prefix) {
					log = append(log, change)
				}
			}
			head = read(table.LaneKey(lane), before)
		}
	}
	slices.SortFunc(log, func(a, b table.Change) int { return cmp.Compare(a.Revision, b.Revision) })
	return log
}

func TestCreateWithALostReplyIsAppliedOnceAndIsNoConflict(t *testing.T) {
	for name, loss := range lostReplies {
		t.Run(name, func(t *testing.T) {
			s, proxy := openBehindProxy(t, spannerstore.Config{}, tuning.Tuning{})
			w, lost := pods.Watch(t, s, pods.Everything("1")), false
			proxy.Inject(func(call faultproxy.Call) faultproxy.Fault {
				if call.Method != "Commit" || lost {
					return faultproxy.Fault{}
				}
				lost = true
				return faultproxy.Fault{LoseReply: loss}
			})

			// The client may ask again with the same transaction, and so learn the outcome.
			if err := s.Create(t.Context(), pods.Key("a"), pods.Pod("a", "once"), nil, 0); err != nil {
				require.True(t, storage.IsInternalError(err), "got %v", err)
				require.ErrorContains(t, err, "may or may not have been applied")
			}
			next := pods.Create(t, s, "b", "")
			require.Equal(t, "a=once", pods.Describe(pods.NextEvent(t, w).Object))
			require.Equal(t, next, pods.NextEvent(t, w).Object)
		})
	}
}

func TestProxyAbortsNoCommitThatWasApplied(t *testing.T) {
	s, proxy := openBehindProxy(t, spannerstore.Config{}, tuning.Tuning{})
	var commits atomic.Int64
	proxy.Inject(func(call faultproxy.Call) faultproxy.Fault {
		if call.Method == "Commit" {
			switch commits.Add(1) {
			case 1:
				return faultproxy.Fault{LoseReply: lostReplies["unavailable"]}
			case 2:
				return faultproxy.Fault{Refuse: status.Error(codes.Aborted, "injected abort")}
			}
		}
		return faultproxy.Fault{}
	})
	err := s.Create(t.Context(), pods.Key("a"), pods.Pod("a", "once"), nil, 0)
	require.False(t, storage.IsExist(err), "the create met its own write")
	require.GreaterOrEqual(t, commits.Load(), int64(2), "the client did not send the commit again")
}
