package spannerstore

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
)

// reader takes as a watcher would, with log in place of Spanner.
type reader struct {
	*subscription
	got      []revision.Revision
	promised revision.Revision
	replays  int
}

func (r *reader) matching(log []table.Change, from, through revision.Revision) (revisions []revision.Revision) {
	for _, change := range log {
		if from < change.Revision && change.Revision <= through && r.watch.Keys.Contains(change.Key) {
			revisions = append(revisions, change.Revision)
		}
	}
	return revisions
}

// step reports whether there was anything to do.
func (r *reader) step(t *testing.T, log []table.Change) bool {
	select {
	case <-r.woken:
	default:
		return false
	}
	changes, progress, evicted, err := r.take()
	require.NoError(t, err)
	taken := r.matching(changes, 0, revision.Revision(len(log)+1))
	require.Len(t, taken, len(changes))
	if evicted != (evictedChanges{}) {
		// Like a real replay, this takes no change to the keys from before the start.
		taken = r.matching(log, max(evicted.from, r.watch.After), evicted.to)
		r.moveTo(evicted.to)
		r.replays++
	}
	if len(taken) > 0 {
		require.Greater(t, taken[0], r.promised, "a change followed its bookmark")
	}
	r.got, r.promised = append(r.got, taken...), max(r.promised, progress)
	return true
}

func startBroadcaster(t *testing.T, limit int64) *broadcaster {
	b := newBroadcaster(Config{HistoryBytes: limit, ProgressInterval: time.Hour}, metrics.For(t.Name()), func(revision.Revision) {})
	b.SkipChangesUpTo(1)
	return b
}

func watchOf(keys table.Range, after, current revision.Revision) engine.Watch {
	return engine.Watch{Filter: engine.Filter{Keys: keys, After: after, Since: min(after, current)}}
}

func TestSubscriptionsGetEachChangeOnceAtAnyPace(t *testing.T) {
	const limit = 16 << 10
	replays := 0
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		b := startBroadcaster(t, limit)
		var log []table.Change
		var readers []*reader
		for range 400 {
			switch action := random.IntN(20); {
			case action == 0 || len(readers) == 0:
				key := testkit.Pick(random, "/a/", "/a/1/", "/b/", "/a/1/1", "/a/1")
				start := revision.Revision(1 + random.IntN(len(log)+5))
				readers = append(readers, &reader{subscription: b.subscribe(watchOf(keysOf(key, key[len(key)-1] == '/'), start, b.published), random.IntN(2) == 0, "/a/", nil)})
			case action == 1:
				testkit.Pick(random, readers...).RequestProgress(0)
			case action < 10:
				published := len(log)
				for range random.IntN(5) {
					key := fmt.Sprintf("/%s/%d/%d", testkit.Pick(random, "a", "ab", "b"), random.IntN(2), random.IntN(2))
					log = append(log, table.Change{Key: key, Revision: revision.Revision(len(log) + 2), Value: make([]byte, random.IntN(500))})
				}
				if through := revision.Revision(len(log) + 1); random.IntN(50) == 0 {
					b.SkipChangesUpTo(through)
				} else {
					b.Publish(log[published:], through)
				}
				require.LessOrEqual(t, b.bytes, int64(limit))
			default:
				testkit.Pick(random, readers...).step(t, log)
			}
		}
		for _, r := range readers {
			for working := true; working; {
				working = r.step(t, log)
			}
			require.Equal(t, r.matching(log, r.watch.After, b.published), r.got, "seed %d", seed)
			replays += r.replays
			r.Close()
		}
		require.Zero(t, len(b.byKey)+len(b.byDirectory)+len(b.unread)+len(b.awaitingProgress), "a subscription outlived close")
	}
	require.Positive(t, replays, "nobody fell behind the history")
}

func TestHistoryRestsWhileNobodyLags(t *testing.T) {
	const limit = 1 << 20
	b := startBroadcaster(t, limit)
	publish := func(changes int) {
		for range changes {
			b.Publish([]table.Change{{Key: "/a/1", Revision: b.published + 1, Value: make([]byte, 1000)}}, b.published+1)
		}
	}
	lagging := b.subscribe(watchOf(table.Prefix("/a/"), 1, 1), false, "", nil)
	publish(2000)
	require.InDelta(t, limit, b.bytes, 2000)
	lagging.Close()
	publish(2000)
	require.Less(t, b.bytes, int64(limit/restingShare*5/4))
}

func TestHurryReachesOnlyTheResourcesCachesThatAreBehind(t *testing.T) {
	b := startBroadcaster(t, 1<<20)
	var awaited []revision.Revision
	b.await = func(rev revision.Revision) { awaited = append(awaited, rev) }
	whole := b.subscribe(watchOf(table.Prefix("/pods/"), 1, 1), true, "", nil)
	part := b.subscribe(watchOf(table.Single("/pods/ns/a"), 1, 1), true, "/pods/", nil)
	client := b.subscribe(watchOf(table.Prefix("/pods/"), 1, 1), false, "/pods/", nil)
	other := b.subscribe(watchOf(table.Prefix("/nodes/"), 1, 1), true, "", nil)
	for _, want := range []revision.Revision{5, 0} {
		b.HurryCaches("/pods/", 5)
		b.Publish(nil, 5)
		for sub, want := range map[*subscription]revision.Revision{whole: want, part: want, client: 0, other: 0} {
			_, progress, _, err := sub.take()
			require.NoError(t, err)
			require.Equal(t, want, progress)
		}
	}
	require.Equal(t, []revision.Revision{5}, awaited)
}

// BenchmarkEvents takes updates from change records, as JSON with the old and the
// new value, through the feed, the sequencer and the broadcaster. One op is one
// event. Run it with -cpu 1.
func BenchmarkEvents(b *testing.B) {
	for _, load := range []eventLoad{
		{bytes: 2048, perCommit: revision.Slots},
		{bytes: 2048, perCommit: 1},
		{bytes: 20480, perCommit: revision.Slots},
		{bytes: 2048, perCommit: revision.Slots, idleWatchers: 10_000},
		{bytes: 2048, perCommit: revision.Slots, idleWatchers: 100_000},
	} {
		b.Run(fmt.Sprintf("bytes=%d/perCommit=%d/idleWatchers=%d", load.bytes, load.perCommit, load.idleWatchers), func(b *testing.B) {
			stream, s := load.start(b)
			b.Run("queued", func(b *testing.B) {
				sub := s.backend.broadcaster.subscribe(watchOf(table.Prefix("/registry/pods/ns/"), stream.Revision(), stream.Revision()), false, "", nil)
				defer sub.Close()
				load.measure(b, stream, func() int {
					<-sub.woken
					changes, _, evicted, err := sub.take()
					if err != nil || evicted != (evictedChanges{}) {
						b.Fatalf("the subscription fell behind: %v", err)
					}
					return len(changes)
				})
			})
			b.Run("decoded", func(b *testing.B) {
				w, err := s.Watch(b.Context(), "/pods/ns/", pods.Everything(fmt.Sprint(stream.Revision())))
				require.NoError(b, err)
				defer w.Stop()
				load.measure(b, stream, func() int {
					if event := <-w.ResultChan(); event.Type != watch.Modified {
						b.Fatalf("got %v", event)
					}
					return 1
				})
			})
		})
	}
}

type eventLoad struct{ bytes, perCommit, idleWatchers int }

func (l eventLoad) start(b *testing.B) (*pods.CannedStream, *store) {
	stream, s := startCanned(b, l.bytes, l.perCommit)
	backend := s.backend
	for i := range l.idleWatchers {
		_, err := s.Watch(b.Context(), fmt.Sprintf("/pods/idle-%d/", i), pods.Everything(fmt.Sprint(stream.Revision())))
		require.NoError(b, err)
	}
	testkit.Eventually(b, "the idle watchers have started", func() bool {
		backend.broadcaster.mu.Lock()
		defer backend.broadcaster.mu.Unlock()
		return len(backend.broadcaster.byDirectory) == l.idleWatchers && len(backend.broadcaster.unread) == 0
	})
	return stream, s
}

// measure asks for events in bursts that fit in history. receive returns how many it took.
func (l eventLoad) measure(b *testing.B, stream *pods.CannedStream, receive func() int) {
	const burst = 500
	deliver := func(commits int) (events int) {
		stream.Send(commits)
		for events < commits*l.perCommit {
			events += receive()
		}
		return events
	}
	// A watch subscribes in the background. Until it has, only one commit is sure to stay
	// in history, and the canned stream cannot replay what has left it.
	deliver(1)

	b.ReportAllocs()
	b.ResetTimer()
	events := 0
	for events < b.N {
		commits := (min(burst, b.N-events) + l.perCommit - 1) / l.perCommit
		events += deliver(commits)
	}
	b.ReportMetric(float64(events)/b.Elapsed().Seconds(), "events/s")
}
