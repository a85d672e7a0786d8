package spannerstore

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	storagetesting "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/model"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/spannertest"
)

// These are faults that other replacements for etcd have shipped. More are in testdata/scenarios.

func openThree(t *testing.T) (stores []*store) {
	database := spannertest.NewDatabase(t)
	for range 3 {
		stores = append(stores, podStore(t, openBackend(t, Config{Database: database}, tuning{})))
	}
	return stores
}

// keepWriting writes a resource other than the pods until stop, which returns how often.
func keepWriting(t *testing.T, backend *Backend) (stop func() int) {
	s := newStore(t, backend, storagebackend.Config{Prefix: "/busy"}, "/pods/", Hooks{})
	ctx, cancel := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	writes := 0
	writer.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			writes++
			assert.NoError(t, s.GuaranteedUpdate(context.WithoutCancel(ctx), podKey("busy"), &example.Pod{}, true, nil, replaceWith(pod("busy", fmt.Sprint(writes)), 0), nil))
		}
	})
	stop = func() int { cancel(); writer.Wait(); return writes }
	t.Cleanup(func() { stop() })
	return stop
}

func TestConsistentListsOfAnIdleResourceOnEveryServer(t *testing.T) {
	useOwnEmulator(t)
	stores := openThree(t)
	idle := create(t, stores[0], "idle", "")
	keepWriting(t, stores[0].backend)
	for _, s := range stores {
		cache := newCacheLayer(t, s, podCodec, suiteCase{})
		ctx := context.WithValue(t.Context(), storagetesting.RecorderContextKey, "idle")
		for range 10 {
			elsewhere, err := stores[0].backend.kv.Write(t.Context(), kv.Write{Key: "/elsewhere", Expect: kv.AnyRevision})
			require.NoError(t, err)
			list := &example.PodList{}
			require.NoError(t, cache.GetList(ctx, "/pods/", everything(""), list))
			require.Equal(t, []example.Pod{*idle}, list.Items)
			require.GreaterOrEqual(t, revisionOf(list), elsewhere.Revision)
		}
		require.Empty(t, cache.recorder.ListRequestForKey("idle"), "the cache gave up waiting, and listed from Spanner")
	}
}

func TestCreateThatRacesAListAndWatchAppearsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const ms = time.Millisecond
		sim := newSimulated(t, model.Config{Seed: 1, Partitions: 4, ReadLatency: 2 * ms, CommitLatency: 12 * ms, StreamDelay: 30 * ms})
		servers := []simulatedServer{sim.start(Config{}, tuning{}), sim.start(Config{}, tuning{})}
		listed, watched := 0, 0
		for i := range 200 {
			var writer sync.WaitGroup
			writer.Go(func() { assert.NoError(t, servers[0].Create(t.Context(), podKey("racer"), pod("racer", ""), nil, 0)) })
			time.Sleep(time.Duration(i) * ms / 10)
			list := listPods(t, servers[i%2])
			w := watchPods(t, servers[i/2%2], everything(list.ResourceVersion))
			writer.Wait()
			time.Sleep(200 * ms)
			require.Equal(t, 1, len(list.Items)+len(w.ResultChan()))
			listed, watched = listed+len(list.Items), watched+len(w.ResultChan())
			w.Stop()
			remove(t, servers[0], "racer")
		}
		require.Positive(t, min(listed, watched), "the race always went one way")
	})
}

func TestThreeServersExpireTenThousandObjectsOnceEach(t *testing.T) {
	const objects = 10_000
	useOwnEmulator(t)
	stores := openThree(t)
	w := watchPods(t, stores[1], everything("1"))
	stop := keepWriting(t, stores[2].backend)
	// All are due at about the same time, however long they take to write.
	due := time.Now().Add(5 * time.Second)
	for first := 0; first < objects; first += 500 {
		var writes []kv.Write
		for i := first; i < first+500; i++ {
			value, err := stores[0].codec.encode(pod(numberedName(i), ""))
			require.NoError(t, err)
			writes = append(writes, kv.Write{Key: "/registry" + podKey(numberedName(i)), Value: value, TTL: max(time.Until(due), time.Second)})
		}
		_, err := stores[0].backend.kv.WriteAll(t.Context(), writes)
		require.NoError(t, err)
	}

	events := map[string][]watch.EventType{}
	for range 2 * objects {
		event := nextEvent(t, w)
		require.NotEqual(t, watch.Error, event.Type, "got %v", event.Object)
		name := event.Object.(*example.Pod).Name
		events[name] = append(events[name], event.Type)
	}
	t.Logf("%d other writes went on", stop())
	requireEvent(t, w, watch.Added, create(t, stores[0], "last", ""))
	for i := range objects {
		require.Equal(t, []watch.EventType{watch.Added, watch.Deleted}, events[numberedName(i)])
	}
	require.Equal(t, objects, counted(t, stores[0].backend.kv.Metrics().Expired))
}

// The stream is canned so that the heap holds only the backend.
func TestUnreadWatchesStayUnderTheCapAndDelayNobody(t *testing.T) {
	const unreadWatches, objectBytes, perCommit = 100, 50 << 10, 20
	stream, s := startCanned(t, objectBytes, perCommit)
	from, empty := everything(versionOf(stream.revision())), liveHeap()
	reading := watchPods(t, s, from)
	for range unreadWatches {
		watchPods(t, s, from)
	}
	var most int64
	// Each update puts two values in history, so this would fill it one and a quarter times.
	for commit := range DefaultHistoryBytes / (2 * objectBytes * perCommit) * 5 / 4 {
		stream.asked <- 1
		for range perCommit {
			require.Equal(t, watch.Modified, nextEvent(t, reading).Type)
		}
		if commit%10 == 0 {
			most = max(most, liveHeap()-empty)
		}
	}
	t.Logf("the live heap grew by at most %d MiB", most>>20)
	require.Less(t, most, int64(DefaultHistoryBytes))
}

func TestWatcherThatFallsBehindHistoryCatchesUp(t *testing.T) {
	backend := openBackend(t, Config{HistoryBytes: 4 << 10}, tuning{})
	s := podStore(t, backend)
	late := watchPods(t, s, everything(create(t, s, "first", "").ResourceVersion))
	var events []watch.Event
	for i := range 30 {
		events = append(events, lifeOf(t, s, numberedName(i))...)
	}
	requireEvents(t, late, events)
	require.Positive(t, counted(t, backend.kv.Metrics().Replays))
	requireEvents(t, late, lifeOf(t, s, "live-again"))
}

func TestEditWithSQLMakesWatchersListAgain(t *testing.T) {
	useOwnEmulator(t)
	inBothModes(t, func(t *testing.T, mode PollerMode, tuned tuning) {
		logger := ktesting.NewLogger(ktesting.NopTL{}, ktesting.NewConfig(ktesting.BufferLogs(true)))
		t.Cleanup(klog.CaptureState().Restore)
		klog.SetLogger(logger)
		logged := logger.GetSink().(ktesting.Underlier).GetBuffer()
		backend := openBackend(t, Config{Poller: mode}, tuned)
		s := podStore(t, backend)
		original := create(t, s, "edited", "original")
		create(t, s, "removed", "")
		value, err := s.codec.encode(pod("edited", "top-secret"))
		require.NoError(t, err)
		editor, err := spanner.NewClient(t.Context(), backend.config.Database)
		require.NoError(t, err)
		defer editor.Close()

		for mended, statement := range []spanner.Statement{
			{SQL: "UPDATE " + schema.Table + " SET value = @value WHERE ENDS_WITH(key, b'edited')", Params: map[string]any{"value": value}},
			{SQL: "DELETE FROM " + schema.Table + " WHERE ENDS_WITH(key, b'removed')"},
		} {
			before := listPods(t, s).ResourceVersion
			w := watchPods(t, s, everything(before))
			_, err = editor.ReadWriteTransaction(t.Context(), func(ctx context.Context, transaction *spanner.ReadWriteTransaction) error {
				_, err := transaction.Update(ctx, statement)
				return err
			})
			require.NoError(t, err)
			last := nextEvent(t, w)
			if last.Type == watch.Modified {
				last = nextEvent(t, w)
			}
			require.EqualValues(t, http.StatusGone, last.Object.(*metav1.Status).Code)
			requireEnd(t, watchPods(t, s, everything(before)), http.StatusGone)
			eventually(t, "the edit is counted and logged", func() bool {
				return counted(t, backend.kv.Metrics().HandEdits) == mended+1 && strings.Count(logged.String(), "Mended a change") == mended+1
			})
		}
		list := listPods(t, s)
		require.Len(t, list.Items, 1)
		require.Equal(t, "edited=top-secret", describe(&list.Items[0]))
		require.Greater(t, revisionOf(&list.Items[0]), revisionOf(original), "caches would keep the old object")
		require.NotContains(t, logged.String(), "top-secret")
		requireEvent(t, watchPods(t, s, everything(list.ResourceVersion)), watch.Modified, update(t, s, "edited", "again"))
	})
}
