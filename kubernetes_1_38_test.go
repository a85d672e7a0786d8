//go:build kubernetes1.38

package spannerstore

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/component-base/featuregate"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/component-base/metrics/testutil"

	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

func TestUpstreamSuiteOfThisMinor(t *testing.T) {
	errUnnamed := errors.New("the key names no object")
	deletion := func(namespaced, withoutPrevious bool) func(context.Context, *testing.T, *fixture) {
		return func(ctx context.Context, t *testing.T, f *fixture) {
			suite.RunTestWatchDeleteEventObjectHaveLatestRV(ctx, t, f, namespaced, withoutPrevious, nil)
		}
	}
	concurrency := func(ctx context.Context, t *testing.T, f *fixture) {
		counted := &countedFixture{fixture: f, t: t, recorder: suite.NewKubernetesRecorder(judgingEtcd{})}
		suite.RunTestOptimisticConcurrency(ctx, t, counted, f.cache != nil, counted.recorder)
	}
	namespaced, unscoped := Hooks{ReverseKey: suite.PodReverseKeyFunc("/pods", true)}, Hooks{ReverseKey: suite.PodReverseKeyFunc("/pods", false)}
	runSuite(t, []suiteCase{
		{name: "Get", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) { suite.RunTestGet(ctx, t, f, f.increaseRevision) }},
		{name: "DeleteOnce", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
			suite.RunTestDeleteOnce(ctx, t, f, f.store.codec.pathPrefix, f.codec)
		}},
		{name: "UpdateOnce", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
			suite.RunTestUpdateOnce(ctx, t, f, f.store.codec.pathPrefix, f.codec)
		}},
		// The test is written for a store that does not tell corrupt objects apart.
		{name: "OptimisticConcurrency", on: onBoth, run: concurrency, gates: withoutCorruptionReports},
		{
			name: "OptimisticConcurrency/gets from the store", on: onCacher, run: concurrency,
			gates: map[featuregate.Feature]bool{features.AllowUnsafeMalformedObjectDeletion: false, features.ConsistentGetFromCache: false},
		},
		{name: "WatchDeleteEventObjectHaveLatestRV", on: onBoth, hooks: namespaced, run: deletion(true, false)},
		{name: "WatchDeleteEventObjectHaveLatestRV/named", on: onBoth, hooks: namespaced, run: deletion(true, true)},
		{name: "WatchDeleteEventObjectHaveLatestRV/no namespace", on: onBoth, hooks: unscoped, clusterScoped: true, run: deletion(false, true)},
		{name: "WatchDeleteEventObjectHaveLatestRV/no hook", on: onStore, run: deletion(true, true)},
		{
			name: "WatchWithoutPrevKVReverseError", on: onStore,
			hooks: Hooks{ReverseKey: func(string) (name, namespace string, err error) { return "", "", errUnnamed }},
			run: func(ctx context.Context, t *testing.T, f *fixture) {
				suite.RunTestWatchWithoutPrevKVReverseError(ctx, t, f, errUnnamed)
			},
		},
		{name: "WatchResync", on: onStore, consecutive: true, run: func(ctx context.Context, t *testing.T, f *fixture) {
			suite.RunTestWatchResync(ctx, t, f, false, false, f.compact, nil, nil)
		}},
		{
			name: "WatchResync", on: onCacher, consecutive: true, awaitCache: true, stepsClock: true, run: resyncThroughCache,
			// With this, the test must cut the cache's own history, which only upstream's package can.
			gates: map[featuregate.Feature]bool{features.WatchCacheStallResume: false},
		},
	})
}

func resyncThroughCache(ctx context.Context, t *testing.T, f *fixture) {
	step := func(spans ...time.Duration) func() {
		return func() {
			for _, span := range spans {
				time.Sleep(50 * time.Millisecond)
				f.clock.Step(span)
			}
			time.Sleep(50 * time.Millisecond)
		}
	}
	begun := map[*testing.T]bool{}
	compact := func(ctx context.Context, part *testing.T, resourceVersion string) {
		f.compactStore(ctx, part, resourceVersion)
		// Each part of the test begins with a cache that has no history.
		if !begun[part] {
			begun[part] = true
			f.cache.Restart(t)
		}
	}
	suite.RunTestWatchResync(ctx, t, f, true, false, compact, step(100*time.Millisecond, 2*time.Second), step(time.Minute+time.Second))
}

// countedFixture tells upstream's recorder of the calls that the store's own metrics count during a write.
type countedFixture struct {
	*fixture
	t        *testing.T
	recorder *suite.KubernetesRecorder
	// nested is what the writes inside the current one's callbacks have counted.
	nested suite.KubernetesRequestStats
}

// judgingEtcd refuses a write that expects a revision.
type judgingEtcd struct{ kubernetes.Interface }

func (judgingEtcd) Get(context.Context, string, kubernetes.GetOptions) (kubernetes.GetResponse, error) {
	return kubernetes.GetResponse{}, nil
}

func (judgingEtcd) OptimisticPut(_ context.Context, _ string, _ []byte, expected int64, _ kubernetes.PutOptions) (kubernetes.PutResponse, error) {
	return kubernetes.PutResponse{Succeeded: expected == 0}, nil
}

func (c *countedFixture) totals() (sums suite.KubernetesRequestStats) {
	families, err := legacyregistry.DefaultGatherer.Gather()
	require.NoError(c.t, err)
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			is := func(operation string) bool {
				return testutil.LabelsMatch(metric, map[string]string{"operation": operation})
			}
			count := uint64(metric.GetCounter().GetValue())
			switch name := family.GetName(); {
			case name == "etcd_request_errors_total":
				sums.Conflicts += count
			case name != "etcd_requests_total":
			case is("update"), is("delete"):
				sums.Writes += count
			case is("get"), is("getCurrentResourceVersion"):
				sums.Gets += count
			}
		}
	}
	return sums
}

func (c *countedFixture) count(ctx context.Context, write func() error) error {
	before := c.totals()
	c.nested = suite.KubernetesRequestStats{}
	err := write()
	after := c.totals()
	own := suite.KubernetesRequestStats{
		Gets: after.Gets - before.Gets - c.nested.Gets, Writes: after.Writes - before.Writes - c.nested.Writes, Conflicts: after.Conflicts - before.Conflicts,
	}
	c.nested = own
	for range own.Gets {
		_, _ = c.recorder.Get(ctx, "", kubernetes.GetOptions{})
	}
	for i := range own.Writes {
		_, _ = c.recorder.OptimisticPut(ctx, "", nil, int64(own.Conflicts-min(i, own.Conflicts)), kubernetes.PutOptions{})
	}
	return err
}

func (c *countedFixture) Delete(ctx context.Context, key string, out runtime.Object, preconditions *storage.Preconditions,
	validate storage.ValidateObjectFunc, cached runtime.Object, opts storage.DeleteOptions) error {
	return c.count(ctx, func() error { return c.fixture.Delete(ctx, key, out, preconditions, validate, cached, opts) })
}

func (c *countedFixture) GuaranteedUpdate(ctx context.Context, key string, out runtime.Object, ignoreNotFound bool,
	preconditions *storage.Preconditions, tryUpdate storage.UpdateFunc, cached runtime.Object) error {
	return c.count(ctx, func() error {
		return c.fixture.GuaranteedUpdate(ctx, key, out, ignoreNotFound, preconditions, tryUpdate, cached)
	})
}

// deafToTheTimer drops the requests for progress that the watch cache makes on its timer.
// It counts the gets that reach it, which are those that the cache gave up waiting for.
type deafToTheTimer struct {
	storage.Interface
	fallbacks atomic.Int64
}

func (*deafToTheTimer) RequestWatchProgress(context.Context) error { return nil }

func (d *deafToTheTimer) Get(ctx context.Context, key string, opts storage.GetOptions, out runtime.Object) error {
	d.fallbacks.Add(1)
	return d.Interface.Get(ctx, key, opts, out)
}

func TestGetsAndRetriesWaitForNeitherTheTimerNorTheStream(t *testing.T) {
	testkit.QuietLogs(t)
	t.Run("library", func(t *testing.T) {
		testkit.InVirtualTime(t, func(t *testing.T) {
			slowest := getAndRetryBehindTheCache(t, func(b *Backend) storage.Interface { return podStore(t, b) })
			t.Logf("the slowest took %s", slowest)
			require.Less(t, slowest, 50*time.Millisecond)
		})
	})
	t.Run("endpoint", func(t *testing.T) {
		getAndRetryBehindTheCache(t, func(b *Backend) storage.Interface {
			listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
			require.NoError(t, err)
			t.Cleanup(b.ServeEtcd(listener))
			config := storagebackend.NewDefaultConfig("/registry", pods.Codec)
			config.Transport.ServerList, config.CompactionInterval = []string{"http://" + listener.Addr().String()}, 0
			upstream, destroy, err := factory.Create(*config.ForResource(pods.Resource), pods.New, pods.NewList, suite.PodReverseKeyFunc("/pods", true), "/pods/")
			require.NoError(t, err)
			t.Cleanup(destroy)
			return upstream
		})
	})
}

// getAndRetryBehindTheCache takes away the timer and the stream, so that a call which needed either would fail or fall back.
func getAndRetryBehindTheCache(t *testing.T, connect func(*Backend) storage.Interface) (slowest time.Duration) {
	const rounds = 50
	world := fakespanner.Production
	world.StreamDelay = time.Hour
	fake := fakespanner.New(world)
	backend := openBackend(t, Config{Database: fakeDatabase, Poller: PollerFollow, ProgressInterval: time.Hour}, tuning.Tuning{Client: fake.Connect("here")})
	here, there := &deafToTheTimer{Interface: connect(backend)}, podStore(t, openOn(t, fake.Connect("there")))
	elsewhere := newStore(t, there.backend, storagebackend.Config{Prefix: "/other"}, "/pods/", Hooks{})
	pods.Create(t, there, "a", "")
	cache := pods.NewCache(t, here, pods.Codec, pods.CacheOptions{})
	streamed := testkit.Counted(t, backend.kv().Metrics().StreamedCommits)
	// The last commit is of another resource, so no event brings the cache to the current revision.
	writeBehindTheCache := func(round int) *example.Pod {
		defer pods.Create(t, elsewhere, pods.NumberedName(round), "")
		return pods.Update(t, there, "a", pods.NumberedName(round))
	}
	tries := 0
	for round := range rounds {
		want, got := writeBehindTheCache(2*round), &example.Pod{}
		started := time.Now()
		require.NoError(t, cache.Get(t.Context(), pods.Key("a"), storage.GetOptions{}, got))
		slowest = max(slowest, time.Since(started))
		require.Equal(t, want, got)

		require.NoError(t, cache.GuaranteedUpdate(t.Context(), pods.Key("a"), got, false, nil, storage.SimpleUpdate(func(runtime.Object) (runtime.Object, error) {
			tries++
			if tries%2 == 1 {
				writeBehindTheCache(2*round + 1)
				started = time.Now()
			} else {
				slowest = max(slowest, time.Since(started))
			}
			return pods.Pod("a", "mine"), nil
		}), nil))
		time.Sleep(time.Duration(round%15) * 7 * time.Millisecond)
	}
	require.Equal(t, 2*rounds, tries)
	require.Zero(t, here.fallbacks.Load(), "gets that the cache gave up on")
	require.Equal(t, streamed, testkit.Counted(t, backend.kv().Metrics().StreamedCommits), "commits that the stream brought")
	return slowest
}

func TestCacheSurvivesTheDeletionOfAnObjectThatCannotBeRead(t *testing.T) {
	f := newFixture(t, suiteCase{hooks: Hooks{ReverseKey: suite.PodReverseKeyFunc("/pods", true)}}, true)
	created := pods.Create(t, f, "a", "kept by the cache")
	w := pods.Watch(t, f, pods.Everything(created.ResourceVersion))
	require.NoError(t, f.Get(t.Context(), pods.Key("a"), storage.GetOptions{}, &example.Pod{}))
	f.failTransformer()(true)
	require.NoError(t, f.store.Delete(t.Context(), pods.Key("a"), &example.Pod{}, nil, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{ExpectTransformOrDecodeError: true}))
	require.Equal(t, watch.Deleted, pods.NextEvent(t, w).Type)
}
