package spannerstore

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/spannertest"
)

// churnFlags make the emulator replace its partitions every second.
var churnFlags = []string{
	"--override_change_stream_partition_token_alive_seconds=1",
	"--change_stream_churning_interval=1s", "--change_stream_churn_thread_sleep_interval=1s",
}

// inBothModes gives a test the tuning under which only the change stream brings
// other servers' commits. Following needs repair, as the emulator can drop a record.
func inBothModes(t *testing.T, run func(*testing.T, PollerMode, tuning)) {
	t.Run("window", func(t *testing.T) { run(t, PollerWindow, tuning{feed: feed.Options{DisableRepair: true}}) })
	t.Run("follow", func(t *testing.T) { run(t, PollerFollow, tuning{}) })
}

// lifeOf makes three commits, and returns their events.
func lifeOf(t *testing.T, s storage.Interface, name string) []watch.Event {
	return []watch.Event{
		{Type: watch.Added, Object: create(t, s, name, "first")},
		{Type: watch.Modified, Object: update(t, s, name, "second")},
		{Type: watch.Deleted, Object: remove(t, s, name)},
	}
}

func requireEvents(t *testing.T, w watch.Interface, events []watch.Event) {
	t.Helper()
	for _, event := range events {
		require.Equal(t, event, nextEvent(t, w))
	}
}

func requireStreamed(t *testing.T, reader *Backend, commits int) {
	t.Helper()
	streamed, repairs := counted(t, reader.kv.Metrics().StreamedCommits), counted(t, reader.kv.Metrics().Repairs)
	t.Logf("of %d commits, the stream brought %d and repair %d", commits, streamed, repairs)
	require.Equal(t, commits, streamed+repairs)
	require.LessOrEqual(t, repairs, commits/50)
}

func TestEventsComeThroughTheChangeStream(t *testing.T) {
	useOwnEmulator(t)
	inBothModes(t, func(t *testing.T, mode PollerMode, tuned tuning) {
		database := spannertest.NewDatabase(t)
		writer := podStore(t, openBackend(t, Config{Database: database}, tuning{}))
		reader := openBackend(t, Config{Database: database, Poller: mode}, tuned)
		w := watchPods(t, podStore(t, reader), everything(listPods(t, writer).ResourceVersion))
		// The counters belong to the database, and so count the reader's first commit at the writer.
		eventually(t, "the writer has seen the reader start", func() bool { return counted(t, reader.kv.Metrics().StreamedCommits) == 1 })

		var events []watch.Event
		for i := range 40 {
			events = append(events, lifeOf(t, writer, numberedName(i))...)
		}
		requireEvents(t, w, events)
		requireStreamed(t, reader, 1+len(events))
	})
}

func TestStreamSurvivesNewPartitionsAndCuts(t *testing.T) {
	useOwnEmulator(t, churnFlags...)
	inBothModes(t, func(t *testing.T, mode PollerMode, tuned tuning) {
		database := spannertest.NewDatabase(t)
		writer := podStore(t, openBackend(t, Config{Database: database}, tuning{}))
		reader, proxy := openBehindProxy(t, Config{Database: database, Poller: mode}, tuned)
		w := watchPods(t, podStore(t, reader), everything(listPods(t, writer).ResourceVersion))
		eventually(t, "the writer has seen the reader start", func() bool { return counted(t, reader.kv.Metrics().StreamedCommits) == 1 })
		requireEvents(t, w, lifeOf(t, writer, "before-the-cuts"))

		commits, partitions := 1+3, map[string]bool{}
		for deadline := time.Now().Add(patience); len(partitions) < 10 || commits < 100; commits += 3 {
			require.True(t, time.Now().Before(deadline), "only %d partitions were read", len(partitions))
			calls := proxy.Record(func() {
				events := lifeOf(t, writer, numberedName(commits))
				if commits%4 == 0 {
					proxy.Cut()
				}
				requireEvents(t, w, events)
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
	first := openBackend(t, Config{Database: database}, tuning{})
	writer := podStore(t, first)
	events := append(lifeOf(t, writer, "a"), lifeOf(t, writer, "b")...)
	first.Close()

	later := openBackend(t, Config{Database: database}, tuning{feed: feed.Options{DisableRepair: true}})
	s := podStore(t, later)
	events = append(events, lifeOf(t, s, "c")...)
	requireEvents(t, watchPods(t, s, everything("1")), events)
	for i, from := range events {
		requireEvents(t, watchPods(t, s, everything(fmt.Sprint(revisionOf(from.Object)))), events[i+1:])
	}
	require.Positive(t, counted(t, later.kv.Metrics().Replays), "history came from memory")
}

func TestReplayCrossesACommitLargerThanAWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const objects = 12
		sim := newSimulated(t, production)
		first := sim.start(Config{}, tuning{})
		var deletes []kv.Write
		for _, key := range storeNumberedPods(t, first.store, objects, strings.Repeat("x", 1_000_000)) {
			deletes = append(deletes, kv.Write{Key: key, Expect: kv.AnyRevision, Delete: true})
		}
		before := listPods(t, first).ResourceVersion
		time.Sleep(time.Second)
		_, err := first.backend.kv.WriteAll(t.Context(), deletes)
		require.NoError(t, err)

		w := watchPods(t, sim.start(Config{}, tuning{}), everything(before))
		for range objects {
			require.Equal(t, watch.Deleted, nextEvent(t, w).Type)
		}
		require.Less(t, counted(t, sim.metrics().Replays), 20, "windows read")
	})
}
