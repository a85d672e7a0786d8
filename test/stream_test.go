package test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	databaseadmin "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/checker"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

// churnFlags make the emulator replace its partitions every second.
var churnFlags = []string{
	"--override_change_stream_partition_token_alive_seconds=1",
	"--change_stream_churning_interval=1s", "--change_stream_churn_thread_sleep_interval=1s",
}

// openWithLateDirectReads opens a server on the emulator whose direct reads wait for a commit's age.
func openWithLateDirectReads(t *testing.T, config spannerstore.Config, age time.Duration) server {
	tuned, err := delayingDirectReads(t, config, tuning.Tuning{Feed: feed.Options{SweepInterval: 50 * ms}}, age)
	require.NoError(t, err)
	return open(t, config, tuned)
}

// inBothModes gives a test the delay of direct reads under which only the change stream brings other
// servers' commits. Following keeps direct reads as a last resort, as the emulator can drop a record.
func inBothModes(t *testing.T, run func(*testing.T, spannerstore.PollerMode, time.Duration)) {
	t.Run("window", func(t *testing.T) { run(t, spannerstore.PollerWindow, testkit.Forever) })
	t.Run("follow", func(t *testing.T) { run(t, spannerstore.PollerFollow, 5*time.Second) })
}

// awaitStart returns once the writer has the reader's first commit. The counters
// belong to the database, and from then on only the reader moves them.
func awaitStart(t *testing.T, reader server) (requireStreamed func(commits int)) {
	counts := func() (streamed, fetched int) {
		return testkit.Counted(t, reader.kv.Metrics().StreamedCommits), testkit.Counted(t, reader.kv.Metrics().FetchedCommits)
	}
	var streamedBefore, fetchedBefore int
	testkit.Eventually(t, "the writer has seen the reader start", func() bool {
		streamedBefore, fetchedBefore = counts()
		return streamedBefore+fetchedBefore == 1
	})
	// The feed counts a commit before it publishes it.
	return func(commits int) {
		streamed, fetched := counts()
		streamed, fetched = streamed-streamedBefore, fetched-fetchedBefore
		t.Logf("of %d commits, the stream brought %d and direct reads %d", commits, streamed, fetched)
		require.Equal(t, commits, streamed+fetched)
		require.LessOrEqual(t, fetched, commits/50)
	}
}

func TestEventsComeThroughTheChangeStream(t *testing.T) {
	testkit.UseOwnEmulator(t)
	inBothModes(t, func(t *testing.T, mode spannerstore.PollerMode, delay time.Duration) {
		database := spannertest.NewDatabase(t)
		writer := open(t, spannerstore.Config{Database: database}, tuning.Tuning{})
		reader := openWithLateDirectReads(t, spannerstore.Config{Database: database, Poller: mode}, delay)
		w := pods.Watch(t, reader, pods.Everything(pods.List(t, writer).ResourceVersion))
		requireStreamed := awaitStart(t, reader)

		var events []watch.Event
		for i := range 40 {
			events = append(events, pods.LifeOf(t, writer, pods.NumberedName(i))...)
		}
		pods.RequireEvents(t, w, events)
		requireStreamed(len(events))
	})
}

func TestStreamSurvivesNewPartitionsAndCuts(t *testing.T) {
	testkit.UseOwnEmulator(t, churnFlags...)
	inBothModes(t, func(t *testing.T, mode spannerstore.PollerMode, delay time.Duration) {
		database := spannertest.NewDatabase(t)
		writer := open(t, spannerstore.Config{Database: database}, tuning.Tuning{})
		proxy := testkit.StartProxy(t)
		reader := openWithLateDirectReads(t, spannerstore.Config{Database: database, Poller: mode, ClientOptions: proxy.ClientOptions()}, delay)
		w := pods.Watch(t, reader, pods.Everything(pods.List(t, writer).ResourceVersion))
		requireStreamed := awaitStart(t, reader)
		pods.RequireEvents(t, w, pods.LifeOf(t, writer, "before-the-cuts"))

		commits, partitions := 3, map[string]bool{}
		for deadline := time.Now().Add(testkit.Patience); len(partitions) < 10 || commits < 100; commits += 3 {
			require.True(t, time.Now().Before(deadline), "only %d partitions were read", len(partitions))
			calls := proxy.Record(func() {
				events := pods.LifeOf(t, writer, pods.NumberedName(commits))
				if commits%4 == 0 {
					proxy.Cut()
				}
				pods.RequireEvents(t, w, events)
			})
			for _, call := range callsTagged(calls, "changes") {
				partitions[call.Request.(*spannerpb.ExecuteSqlRequest).GetParams().GetFields()["token"].GetStringValue()] = true
			}
		}
		requireStreamed(commits)
	})
}

func TestWatchResumesFromEveryEventOnALaterBackend(t *testing.T) {
	database := spannertest.NewDatabase(t)
	writer := open(t, spannerstore.Config{Database: database}, tuning.Tuning{})
	events := append(pods.LifeOf(t, writer, "a"), pods.LifeOf(t, writer, "b")...)
	writer.backend.Close()

	s := openWithLateDirectReads(t, spannerstore.Config{Database: database}, testkit.Forever)
	events = append(events, pods.LifeOf(t, s, "c")...)
	pods.RequireEvents(t, pods.Watch(t, s, pods.Everything("1")), events)
	for i, from := range events {
		pods.RequireEvents(t, pods.Watch(t, s, pods.Everything(fmt.Sprint(pods.RevisionOf(from.Object)))), events[i+1:])
	}
	require.Positive(t, testkit.Counted(t, s.kv.Metrics().Replays), "history came from memory")
}

func TestEventsComeThroughDirectReadsAlone(t *testing.T) {
	database := spannertest.NewDatabase(t)
	writer := open(t, spannerstore.Config{Database: database}, tuning.Tuning{})
	events := pods.LifeOf(t, writer, "before")
	reader, proxy := openBehindProxy(t, spannerstore.Config{Database: database}, tuning.Tuning{})
	proxy.Inject(func(call faultproxy.Call) (fault faultproxy.Fault) {
		if call.Tag == "changes" {
			fault.Refuse = status.Error(codes.ResourceExhausted, "too many readers")
		}
		return fault
	})
	w := pods.Watch(t, reader, pods.Everything("1"))
	pods.RequireEvents(t, w, append(events, pods.LifeOf(t, writer, "after")...))
}

func TestOnlyACommandQueriesTheStreamAtLowPriority(t *testing.T) {
	s, proxy := openBehindProxy(t, spannerstore.Config{}, tuning.Tuning{Feed: feed.Options{SweepInterval: time.Hour}})
	pods.LifeOf(t, s, "a")
	heads, err := s.kv.Heads(t.Context())
	require.NoError(t, err)
	past := history.Until(s.kv, heads, table.Prefix(""), 0)
	requirePriority := func(want spannerpb.RequestOptions_Priority, read func() error) {
		queries := callsTagged(proxy.Record(func() { require.NoError(t, read()) }), "changes")
		require.NotEmpty(t, queries)
		for _, query := range queries {
			require.Equal(t, want, query.Request.(*spannerpb.ExecuteSqlRequest).GetRequestOptions().GetPriority())
		}
	}
	requirePriority(spannerpb.RequestOptions_PRIORITY_LOW, func() error {
		return past.Changes(t.Context(), past.Earliest(), table.Prefix(prefix).Contains, func(history.Change) error { return nil })
	})
	requirePriority(spannerpb.RequestOptions_PRIORITY_UNSPECIFIED, func() error {
		return s.kv.Client().Changes(t.Context(), table.StreamQuery{Start: heads.ReadAt, End: heads.ReadAt}, func(table.Record) error { return nil })
	})
}

// captureLogs returns what has been logged since.
func captureLogs(t *testing.T) fmt.Stringer {
	logger := ktesting.NewLogger(ktesting.NopTL{}, ktesting.NewConfig(ktesting.BufferLogs(true)))
	t.Cleanup(klog.CaptureState().Restore)
	klog.SetLogger(logger)
	return logger.GetSink().(ktesting.Underlier).GetBuffer()
}

// requireSelectorSeesAnObjectLeave needs the old value, which only the right capture type has.
func requireSelectorSeesAnObjectLeave(t *testing.T, writer, reader server, alter func()) {
	selected := podOf(checker.Object{Key: "k", Value: "a"})
	require.NoError(t, writer.Create(t.Context(), "/pods/k", selected, selected, 0))
	opts := selecting(checker.Selector{ValuePrefix: "a"})
	opts.ResourceVersion = selected.ResourceVersion
	w := pods.Watch(t, reader, opts)
	alter()
	left := &example.Pod{}
	require.NoError(t, writer.GuaranteedUpdate(t.Context(), "/pods/k", left, false, nil, pods.ReplaceWith(podOf(checker.Object{Key: "k", Value: "b"}), 0), nil))
	selected.ResourceVersion = left.ResourceVersion
	pods.RequireEvent(t, w, watch.Deleted, selected)
}

func TestRecordsOfAnotherCaptureTypeAreNotTrusted(t *testing.T) {
	const fix = "value_capture_type = 'NEW_ROW_AND_OLD_VALUES'"
	// With direct reads delayed, the stream's record would win the race.
	const delay = time.Second
	t.Run("emulator", func(t *testing.T) {
		logged, database := captureLogs(t), spannertest.NewDatabase(t)
		writer := open(t, spannerstore.Config{Database: database}, tuning.Tuning{})
		reader := openWithLateDirectReads(t, spannerstore.Config{Database: database, Poller: spannerstore.PollerFollow}, delay)
		requireSelectorSeesAnObjectLeave(t, writer, reader, func() {
			admin, err := databaseadmin.NewDatabaseAdminClient(t.Context())
			require.NoError(t, err)
			defer admin.Close()
			altering, err := admin.UpdateDatabaseDdl(t.Context(), &databasepb.UpdateDatabaseDdlRequest{
				Database: database, Statements: []string{"ALTER CHANGE STREAM " + schema.ChangeStream + " SET OPTIONS (value_capture_type = 'NEW_ROW')"},
			})
			require.NoError(t, err)
			require.NoError(t, altering.Wait(t.Context()))
		})
		testkit.Eventually(t, "the fix is logged", func() bool { return strings.Contains(logged.String(), fix) })
	})
	t.Run("simulated", func(t *testing.T) {
		logged := captureLogs(t)
		inSimulation(t, fakespanner.Production, func(t *testing.T, sim *simulated) {
			writer := sim.start(spannerstore.Config{}, tuning.Tuning{})
			sim.directReadDelay = delay
			reader := sim.start(spannerstore.Config{}, tuning.Tuning{})
			requireSelectorSeesAnObjectLeave(t, writer.server, reader.server, sim.spanner.CaptureOnlyNewRows)
			w := pods.Watch(t, reader, pods.Everything(pods.List(t, reader).ResourceVersion))
			pods.RequireEvents(t, w, pods.LifeOf(t, writer, "deleted-too"))
			require.Positive(t, sim.counted(sim.metrics().StreamErrors))
			require.Equal(t, 2, strings.Count(logged.String(), fix), "each server says so once")

			sim.spanner.WriteExternally(table.Mutation{Key: prefix + "/pods/k", Delete: true})
			pods.RequireEnd(t, w, http.StatusGone)
		})
	})
}

func TestOnlyASilentPartitionIsQueriedAgain(t *testing.T) {
	config := fakespanner.Production
	config.Partitions = 8
	inSimulation(t, config, func(t *testing.T, sim *simulated) {
		writer, reader := sim.start(spannerstore.Config{}, tuning.Tuning{}), sim.start(spannerstore.Config{}, tuning.Tuning{})
		w := pods.Watch(t, reader, pods.Everything(pods.List(t, reader).ResourceVersion))
		queries := func() int64 { return callsOf(reader)[fakespanner.TagChanges] }
		time.Sleep(time.Second)
		before := queries()

		for i := range 30 {
			sim.spanner.SetFaults(fakespanner.Faults{DropRecord: 1})
			pods.RequireEvent(t, w, watch.Added, pods.Create(t, writer, pods.NumberedName(i), ""))
			time.Sleep(2 * time.Second)
		}
		require.Equal(t, 30, sim.counted(sim.metrics().Repairs))
		require.Equal(t, before, queries(), "repairs restarted a query")

		sim.spanner.SetFaults(fakespanner.Faults{})
		sim.spanner.Stall(3, 45*time.Second)
		time.Sleep(time.Minute)
		require.Equal(t, before+4, queries(), "one partition, once for each ten seconds of silence")
	})
}
