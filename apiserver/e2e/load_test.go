package e2e

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/tools/cache"
)

const (
	writersPerServer = 2
	// ledgers is few, so that servers contend for the same objects.
	ledgers = 4
	// progressWrites is how many acknowledged writes show that a server works.
	progressWrites = 20
	writePause     = 50 * time.Millisecond
)

// load appends entries, each unique, to a few widgets that serve as ledgers. An
// append is not idempotent, and a server repeats one that it believes met a
// conflict. So a lost write is a missing entry, and one applied twice is a
// repeated entry.
type load struct {
	informers map[*server]cache.SharedInformer
	stop      func()
	sent      atomic.Int64

	mu           sync.Mutex
	acknowledged []string
	successes    map[*server]int
}

func startLoad(t *testing.T, servers []*server) *load {
	t.Helper()
	for i := range ledgers {
		_, err := servers[0].widgets().Create(t.Context(), newWidget(fmt.Sprint("ledger-", i)), metav1.CreateOptions{})
		require.NoError(t, err)
	}
	l := &load{informers: map[*server]cache.SharedInformer{}, successes: map[*server]int{}}
	for _, s := range servers {
		l.informers[s] = watchLedgers(t, s)
	}

	// Writes in flight are left to finish, so that the ledgers then stand still.
	running, cancel := context.WithCancel(t.Context())
	var writers sync.WaitGroup
	for _, s := range servers {
		for range writersPerServer {
			writers.Go(func() { wait.Until(func() { l.appendEntry(t.Context(), s) }, writePause, running.Done()) })
		}
	}
	l.stop = func() {
		cancel()
		writers.Wait()
	}
	t.Cleanup(l.stop)
	return l
}

// watchLedgers fails the test if a ledger ever changes other than by growing.
func watchLedgers(t *testing.T, s *server) cache.SharedInformer {
	t.Helper()
	informer := dynamicinformer.NewFilteredDynamicInformer(s.dynamic, widgets, namespace, 0, nil, nil).Informer()
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		UpdateFunc: func(previous, next any) {
			before, after := entriesOf(previous.(*unstructured.Unstructured)), entriesOf(next.(*unstructured.Unstructured))
			assert.Equal(t, before, after[:min(len(before), len(after))], "a watcher saw history rewritten")
		},
		DeleteFunc: func(any) { t.Error("a watcher saw a ledger deleted") },
	})
	require.NoError(t, err)
	runInformer(t, informer)
	return informer
}

func (l *load) appendEntry(ctx context.Context, s *server) {
	n := l.sent.Add(1)
	entry := fmt.Sprint(n)
	err := s.client.RESTClient().Patch(types.JSONPatchType).
		AbsPath("/apis", widgets.Group, widgets.Version).Namespace(namespace).Resource(widgets.Resource).Name(fmt.Sprint("ledger-", n%ledgers)).
		Body(fmt.Appendf(nil, `[{"op":"add","path":"/entries/-","value":%q}]`, entry)).
		MaxRetries(0). // A second request would be a second write.
		Do(ctx).Error()

	l.mu.Lock()
	defer l.mu.Unlock()
	if err == nil {
		l.acknowledged = append(l.acknowledged, entry)
		l.successes[s]++
	}
}

// awaitProgress waits until each server has acknowledged more writes.
func (l *load) awaitProgress(t *testing.T, servers ...*server) {
	t.Helper()
	successes := func() map[*server]int {
		l.mu.Lock()
		defer l.mu.Unlock()
		return maps.Clone(l.successes)
	}
	before := successes()
	eventually(t, func(t *assert.CollectT) {
		now := successes()
		for _, s := range servers {
			assert.GreaterOrEqual(t, now[s]-before[s], progressWrites, "writes through port %d", s.Port)
		}
	})
}

// verify checks the ledgers as every server lists them, and as its watcher saw
// them. Call it after stop.
func (l *load) verify(t *testing.T) {
	t.Helper()
	ctx := t.Context()
	for s, informer := range l.informers {
		list, err := s.widgets().List(ctx, metav1.ListOptions{})
		require.NoError(t, err)
		require.Len(t, list.Items, ledgers)
		applied := map[string]int{}
		for _, ledger := range list.Items {
			for _, entry := range entriesOf(&ledger) {
				applied[entry]++
				require.Equal(t, 1, applied[entry], "write %s was applied twice", entry)
			}
			eventually(t, func(t *assert.CollectT) {
				watched, _, err := informer.GetStore().Get(&ledger)
				require.NoError(t, err)
				assert.Equal(t, &ledger, watched)
			})
		}
		lost := slices.DeleteFunc(slices.Clone(l.acknowledged), func(entry string) bool { return applied[entry] > 0 })
		require.Empty(t, lost, "acknowledged writes are missing on port %d", s.Port)
	}
}

func (l *load) String() string {
	return fmt.Sprintf("%d writes sent, %d acknowledged", l.sent.Load(), len(l.acknowledged))
}
