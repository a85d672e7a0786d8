package test

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	storagetesting "k8s.io/apiserver/pkg/storage/testing"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

// These are faults that other replacements for etcd have shipped. More are in testdata/scenarios.

func openThree(t *testing.T) (stores []server) {
	database := spannertest.NewDatabase(t)
	for range 3 {
		stores = append(stores, open(t, spannerstore.Config{Database: database}, tuning.Tuning{}))
	}
	return stores
}

// keepWriting writes a resource other than the pods until stop, which returns how often.
func keepWriting(t *testing.T, backend *spannerstore.Backend) (stop func() int) {
	s := pods.NewStore(t, backend, "/busy")
	ctx, cancel := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	writes := 0
	writer.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			writes++
			assert.NoError(t, s.GuaranteedUpdate(context.WithoutCancel(ctx), pods.Key("busy"), &example.Pod{}, true, nil, pods.ReplaceWith(pods.Pod("busy", fmt.Sprint(writes)), 0), nil))
		}
	})
	stop = func() int { cancel(); writer.Wait(); return writes }
	t.Cleanup(func() { stop() })
	return stop
}

func TestConsistentListsOfAnIdleResourceOnEveryServer(t *testing.T) {
	testkit.UseOwnEmulator(t)
	stores := openThree(t)
	idle := pods.Create(t, stores[0], "idle", "")
	keepWriting(t, stores[0].backend)
	for _, s := range stores {
		cache := pods.NewCache(t, s, pods.Codec, pods.CacheOptions{})
		ctx := context.WithValue(t.Context(), storagetesting.RecorderContextKey, "idle")
		for range 10 {
			elsewhere, err := stores[0].kv.Write(t.Context(), table.Write{Key: "/elsewhere", Expect: table.AnyRevision})
			require.NoError(t, err)
			list := &example.PodList{}
			require.NoError(t, cache.GetList(ctx, "/pods/", pods.Everything(""), list))
			require.Equal(t, []example.Pod{*idle}, list.Items)
			require.GreaterOrEqual(t, pods.RevisionOf(list), elsewhere.Revision)
		}
		require.Empty(t, cache.Recorder.ListRequestForKey("idle"), "the cache gave up waiting, and listed from Spanner")
	}
}

func TestCreateThatRacesAListAndWatchAppearsOnce(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		sim := newSimulated(t, fakespanner.Config{Seed: 1, Partitions: 4, ReadLatency: 2 * ms, CommitLatency: 12 * ms, StreamDelay: 30 * ms})
		servers := []simulatedServer{sim.start(spannerstore.Config{}, tuning.Tuning{}), sim.start(spannerstore.Config{}, tuning.Tuning{})}
		listed, watched := 0, 0
		for i := range 200 {
			var writer sync.WaitGroup
			writer.Go(func() {
				assert.NoError(t, servers[0].Create(t.Context(), pods.Key("racer"), pods.Pod("racer", ""), nil, 0))
			})
			time.Sleep(time.Duration(i) * ms / 10)
			list := pods.List(t, servers[i%2])
			w := pods.Watch(t, servers[i/2%2], pods.Everything(list.ResourceVersion))
			writer.Wait()
			time.Sleep(200 * ms)
			require.Equal(t, 1, len(list.Items)+len(w.ResultChan()))
			listed, watched = listed+len(list.Items), watched+len(w.ResultChan())
			w.Stop()
			pods.Remove(t, servers[0], "racer")
		}
		require.Positive(t, min(listed, watched), "the race always went one way")
	})
}

func TestThreeServersExpireTenThousandObjectsOnceEach(t *testing.T) {
	const objects = 10_000
	testkit.UseOwnEmulator(t)
	stores := openThree(t)
	w := pods.Watch(t, stores[1], pods.Everything("1"))
	stop := keepWriting(t, stores[2].backend)
	// All are due at about the same time, however long they take to write.
	due := time.Now().Add(5 * time.Second)
	for first := 0; first < objects; first += 500 {
		var writes []table.Write
		for i := first; i < first+500; i++ {
			value := pods.Encode(t, pods.NumberedName(i), "")
			writes = append(writes, table.Write{Key: "/registry" + pods.Key(pods.NumberedName(i)), Value: value, TTL: max(time.Until(due), time.Second)})
		}
		_, err := stores[0].kv.WriteAll(t.Context(), writes)
		require.NoError(t, err)
	}

	events := map[string][]watch.EventType{}
	for range 2 * objects {
		event := pods.NextEvent(t, w)
		require.NotEqual(t, watch.Error, event.Type, "got %v", event.Object)
		name := event.Object.(*example.Pod).Name
		events[name] = append(events[name], event.Type)
	}
	t.Logf("%d other writes went on", stop())
	pods.RequireEvent(t, w, watch.Added, pods.Create(t, stores[0], "last", ""))
	for i := range objects {
		require.Equal(t, []watch.EventType{watch.Added, watch.Deleted}, events[pods.NumberedName(i)])
	}
	// A delete is counted after its event.
	expired := func() int { return testkit.Counted(t, stores[0].kv.Metrics().Expired) }
	testkit.Eventually(t, "every expiry is counted", func() bool { return expired() >= objects })
	require.Equal(t, objects, expired())
}

func TestFloorOfOnePrefixRefusesOnlyItsOwnOldRevisions(t *testing.T) {
	inSimulation(t, fakespanner.Production, func(t *testing.T, sim *simulated) {
		s := sim.start(spannerstore.Config{}, tuning.Tuning{})
		other := pods.NewStore(t, s.backend, "/other")
		old := pods.Everything(pods.Create(t, other, "first", "").ResourceVersion)
		running := pods.Watch(t, other, old)
		require.NoError(t, enginetest.Tuned(t, sim.database, tuning.Tuning{Client: sim.spanner.Connect("command")}).Claim(prefix+"/", engine.Importing).Finish(t.Context()))

		pods.RequireEnd(t, pods.Watch(t, s, old), http.StatusGone)
		resumed, events := pods.Watch(t, other, old), pods.LifeOf(t, other, "a")
		pods.RequireEvents(t, running, events)
		pods.RequireEvents(t, resumed, events)
		old.ResourceVersionMatch = metav1.ResourceVersionMatchExact
		require.NoError(t, other.GetList(t.Context(), "/pods/", old, &example.PodList{}))
		err := s.GetList(t.Context(), "/pods/", old, &example.PodList{})
		require.True(t, apierrors.IsResourceExpired(err), "got %v", err)
	})
}
