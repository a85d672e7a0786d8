package test

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

// churnFlags make the emulator replace its partitions every second.
var churnFlags = []string{
	"--override_change_stream_partition_token_alive_seconds=1",
	"--change_stream_churning_interval=1s", "--change_stream_churn_thread_sleep_interval=1s",
}

// inBothModes gives a test the tuning under which only the change stream brings
// other servers' commits. Following needs repair, as the emulator can drop a record.
func inBothModes(t *testing.T, run func(*testing.T, spannerstore.PollerMode, tuning.Tuning)) {
	t.Run("window", func(t *testing.T) {
		run(t, spannerstore.PollerWindow, tuning.Tuning{Feed: feed.Options{DisableRepair: true}})
	})
	t.Run("follow", func(t *testing.T) { run(t, spannerstore.PollerFollow, tuning.Tuning{}) })
}

func requireStreamed(t *testing.T, reader server, commits int) {
	t.Helper()
	streamed, repairs := testkit.Counted(t, reader.kv.Metrics().StreamedCommits), testkit.Counted(t, reader.kv.Metrics().Repairs)
	t.Logf("of %d commits, the stream brought %d and repair %d", commits, streamed, repairs)
	require.Equal(t, commits, streamed+repairs)
	require.LessOrEqual(t, repairs, commits/50)
}

func TestEventsComeThroughTheChangeStream(t *testing.T) {
	testkit.UseOwnEmulator(t)
	inBothModes(t, func(t *testing.T, mode spannerstore.PollerMode, tuned tuning.Tuning) {
		database := spannertest.NewDatabase(t)
		writer := open(t, spannerstore.Config{Database: database}, tuning.Tuning{})
		reader := open(t, spannerstore.Config{Database: database, Poller: mode}, tuned)
		w := pods.Watch(t, reader, pods.Everything(pods.List(t, writer).ResourceVersion))
		// The counters belong to the database, and so count the reader's first commit at the writer.
		testkit.Eventually(t, "the writer has seen the reader start", func() bool { return testkit.Counted(t, reader.kv.Metrics().StreamedCommits) == 1 })

		var events []watch.Event
		for i := range 40 {
			events = append(events, pods.LifeOf(t, writer, pods.NumberedName(i))...)
		}
		pods.RequireEvents(t, w, events)
		requireStreamed(t, reader, 1+len(events))
	})
}

func TestStreamSurvivesNewPartitionsAndCuts(t *testing.T) {
	testkit.UseOwnEmulator(t, churnFlags...)
	inBothModes(t, func(t *testing.T, mode spannerstore.PollerMode, tuned tuning.Tuning) {
		database := spannertest.NewDatabase(t)
		writer := open(t, spannerstore.Config{Database: database}, tuning.Tuning{})
		reader, proxy := openBehindProxy(t, spannerstore.Config{Database: database, Poller: mode}, tuned)
		w := pods.Watch(t, reader, pods.Everything(pods.List(t, writer).ResourceVersion))
		testkit.Eventually(t, "the writer has seen the reader start", func() bool { return testkit.Counted(t, reader.kv.Metrics().StreamedCommits) == 1 })
		pods.RequireEvents(t, w, pods.LifeOf(t, writer, "before-the-cuts"))

		commits, partitions := 1+3, map[string]bool{}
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
		requireStreamed(t, reader, commits)
	})
}

func TestWatchResumesFromEveryEventOnALaterBackend(t *testing.T) {
	database := spannertest.NewDatabase(t)
	writer := open(t, spannerstore.Config{Database: database}, tuning.Tuning{})
	events := append(pods.LifeOf(t, writer, "a"), pods.LifeOf(t, writer, "b")...)
	writer.backend.Close()

	s := open(t, spannerstore.Config{Database: database}, tuning.Tuning{Feed: feed.Options{DisableRepair: true}})
	events = append(events, pods.LifeOf(t, s, "c")...)
	pods.RequireEvents(t, pods.Watch(t, s, pods.Everything("1")), events)
	for i, from := range events {
		pods.RequireEvents(t, pods.Watch(t, s, pods.Everything(fmt.Sprint(pods.RevisionOf(from.Object)))), events[i+1:])
	}
	require.Positive(t, testkit.Counted(t, s.kv.Metrics().Replays), "history came from memory")
}

func TestReplayCrossesACommitLargerThanAWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const objects = 12
		sim := newSimulated(t, production)
		first := sim.start(spannerstore.Config{}, tuning.Tuning{})
		var deletes []kv.Write
		for _, key := range pods.Fill(t, first.kv, prefix, objects, strings.Repeat("x", 1_000_000)) {
			deletes = append(deletes, kv.Write{Key: key, Expect: kv.AnyRevision, Delete: true})
		}
		before := pods.List(t, first).ResourceVersion
		time.Sleep(time.Second)
		_, err := first.kv.WriteAll(t.Context(), deletes)
		require.NoError(t, err)

		w := pods.Watch(t, sim.start(spannerstore.Config{}, tuning.Tuning{}), pods.Everything(before))
		for range objects {
			require.Equal(t, watch.Deleted, pods.NextEvent(t, w).Type)
		}
		require.Less(t, testkit.Counted(t, sim.metrics().Replays), 20, "windows read")
	})
}
