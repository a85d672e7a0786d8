package test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/checker"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
)

// workload is random clients on several backends, for the simulation and the
// fault tests. Few keys make for many races.
type workload struct {
	t       *testing.T
	seed    uint64
	history checker.History
	// pause is the longest that a client waits between calls.
	pause            time.Duration
	writers, readers int
	// largeKiB is the size of the objects that bulk makes, or zero for none.
	largeKiB int

	mu     sync.Mutex
	stores []server
	// shown is revisions that clients were given, for others to list at and watch from.
	shown []revision.Revision

	// applied counts the writes that were acknowledged.
	applied atomic.Int64
	// goal, once set, is the revision that every watcher must reach.
	goal     atomic.Int64
	watchers sync.WaitGroup
	probes   []*probe
}

const (
	workloadNamespaces = 2
	workloadNames      = 8
	bulkObjects        = 12
	callTimeout        = 5 * time.Second
)

func (w *workload) random(role, index int) *rand.Rand {
	return rand.New(rand.NewPCG(w.seed, uint64(role<<16|index)))
}

func (w *workload) anyStore(random *rand.Rand) storage.Interface {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.stores[random.IntN(len(w.stores))]
}

func (w *workload) anyClient(random *rand.Rand) recordedClient {
	return recordedClient{w.anyStore(random), &w.history}
}

func (w *workload) setStore(i int, store server) {
	w.probe(fmt.Sprint("the watch that stayed on server ", i), store, 0)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stores[i] = store
}

func (w *workload) show(rev revision.Revision) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.shown = append(w.shown, rev)
}

func (w *workload) firstShown() revision.Revision {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.shown[0]
}

// anyShown returns one of the last hundred revisions, or zero.
func (w *workload) anyShown(random *rand.Rand) revision.Revision {
	back := random.IntN(100)
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.shown) == 0 {
		return 0
	}
	return w.shown[len(w.shown)-1-back%len(w.shown)]
}

func anySelector(random *rand.Rand) checker.Selector {
	return checker.Selector{KeyPrefix: []string{"", "n0/", "n1/"}[random.IntN(3)], ValuePrefix: []string{"", "", "a"}[random.IntN(3)]}
}

func nap(ctx context.Context, random *rand.Rand, longest time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(time.Duration(random.Int64N(int64(longest)))):
	}
	return ctx.Err() == nil
}

// run writes and lists while during runs. The watchers go on until settle.
func (w *workload) run(during func()) {
	ctx, stop := context.WithCancel(w.t.Context())
	for i, store := range w.stores {
		w.setStore(i, store)
	}
	var clients sync.WaitGroup
	if w.largeKiB > 0 {
		clients.Go(func() { w.bulk(ctx, w.random(4, 0)) })
	}
	for i := range w.writers {
		clients.Go(func() { w.write(ctx, i) })
	}
	for i := range w.readers {
		clients.Go(func() { w.list(ctx, w.random(2, i)) })
		w.watchers.Go(func() { w.watch(w.random(3, i)) })
	}
	defer clients.Wait()
	defer stop()
	during()
}

func (w *workload) write(running context.Context, id int) {
	random := w.random(1, id)
	known := map[string]checker.Object{}
	for serial := 0; nap(running, random, w.pause); serial++ {
		key := fmt.Sprintf("n%d/k%d", random.IntN(workloadNamespaces), random.IntN(workloadNames))
		client := w.anyClient(random)
		timeout := callTimeout
		if random.IntN(20) == 0 {
			timeout = w.pause / 10 // The caller gives up while the write is queued or in flight.
		}
		ctx, cancel := context.WithTimeout(w.t.Context(), timeout)
		seen, remembered := known[key]
		if !remembered || random.IntN(4) > 0 {
			seen, _ = client.get(ctx, key) // After a failure the write just expects no object.
			seen.Key = key
		}
		var op checker.Operation
		if seen.Revision != 0 && random.IntN(4) == 0 {
			op = client.delete(ctx, seen)
		} else {
			op = client.put(ctx, seen, fmt.Sprintf("%c%d.%d", 'a'+random.IntN(2), id, serial), uint64(random.IntN(4)/3))
		}
		cancel()
		if delete(known, key); op.Outcome == checker.Applied {
			w.applied.Add(1)
			if w.show(op.Revision); op.Verb == checker.Put {
				known[key] = op.Object
			}
		}
	}
}

// bulk creates large objects, and then deletes them all at once, as deleting a collection does.
func (w *workload) bulk(running context.Context, random *rand.Rand) {
	for round := 0; nap(running, random, 20*w.pause); round++ {
		client := w.anyClient(random)
		ctx, cancel := context.WithTimeout(w.t.Context(), callTimeout)
		var calls sync.WaitGroup
		created := make([]checker.Operation, bulkObjects)
		for i := range created {
			calls.Go(func() {
				created[i] = client.put(ctx, checker.Object{Key: fmt.Sprintf("n1/bulk%d.%d", round, i)}, fmt.Sprint("a", paddingMark, w.largeKiB), 0)
			})
		}
		calls.Wait()
		for _, op := range created {
			if op.Outcome == checker.Applied {
				calls.Go(func() { client.delete(ctx, op.Object) })
			}
		}
		calls.Wait()
		cancel()
	}
}

func (w *workload) list(running context.Context, random *rand.Rand) {
	for nap(running, random, 2*w.pause) {
		at := revision.Revision(0)
		if random.IntN(3) > 0 {
			at = w.anyShown(random)
		}
		ctx, cancel := context.WithTimeout(w.t.Context(), callTimeout)
		list, err := w.anyClient(random).list(ctx, anySelector(random), at, []int64{0, 3, 7}[random.IntN(3)],
			func() storage.Interface { return w.anyStore(random) })
		cancel()
		assert.NotErrorIs(w.t, err, errBroken)
		assert.False(w.t, storage.IsTooLargeResourceVersion(err), "revision %d was handed out, and is now in the future", at)
		if apierrors.IsResourceExpired(err) {
			w.history.AddList(checker.List{Revision: max(at, list.Revision), ExpiredAt: w.history.SpannerTime()})
		}
		if err == nil {
			w.show(list.Revision)
		}
	}
}

// watch behaves as an informer that keeps changing its server, and is slow at times.
func (w *workload) watch(random *rand.Rand) {
	record := &checker.Watch{Selector: anySelector(random)}
	reached := func() bool { return w.reached(record) }
	for !reached() && nap(w.t.Context(), random, 5*w.pause) {
		client := w.anyClient(random)
		ctx, cancel := context.WithTimeout(w.t.Context(), time.Duration(10+random.IntN(40))*w.pause)
		events, slow := 1+random.IntN(60), random.IntN(4) == 0
		err := client.watch(ctx, record, func() bool {
			if slow && w.goal.Load() == 0 {
				nap(ctx, random, 4*w.pause)
			}
			if random.IntN(5) == 0 {
				w.show(record.Position())
				assert.NoError(w.t, client.store.RequestWatchProgress(ctx))
			}
			events--
			return events > 0 && !reached()
		})
		cancel()
		if errors.Is(err, errBroken) {
			w.t.Error(err)
		}
		switch {
		case reached():
		case record.ExpiredAt != 0 || record.Start == 0:
			record = &checker.Watch{Selector: record.Selector}
		case w.goal.Load() == 0 && random.IntN(5) == 0:
			record = &checker.Watch{Selector: anySelector(random), Start: w.anyShown(random)}
		default:
			record = &checker.Watch{Selector: record.Selector, Start: record.Position(), Resumes: record}
		}
	}
}

func decodeLog(t *testing.T, log []table.Change) (decodedLog []checker.Change) {
	for _, change := range log {
		if !strings.HasPrefix(change.Key, prefix+"/") {
			continue
		}
		object := checker.Object{Key: change.Key[len(prefix+"/pods/"):], Revision: change.Revision}
		if change.Kind != table.Deleted {
			decoded, err := runtime.Decode(pods.Codec, change.Value)
			require.NoError(t, err)
			object.Value = objectOf(decoded).Value
		}
		decodedLog = append(decodedLog, checker.Change{Kind: change.Kind, Object: object})
	}
	return decodedLog
}
