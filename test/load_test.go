package test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/assert"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

// delays is safe for concurrent use.
type delays struct {
	mu     sync.Mutex
	values []time.Duration
}

func (d *delays) add(delay time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.values = append(d.values, delay)
}

func (d *delays) count() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.values)
}

// since returns those that came after the first so many.
func (d *delays) since(count int) *delays {
	d.mu.Lock()
	defer d.mu.Unlock()
	return &delays{values: slices.Clone(d.values[count:])}
}

func (d *delays) percentile(p int) time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Sorted(slices.Values(d.values))[(len(d.values)-1)*p/100].Round(100 * time.Microsecond)
}

func (d *delays) String() string {
	return fmt.Sprintf("p50 %s, p99 %s, max %s", d.percentile(50), d.percentile(99), d.percentile(100))
}

// leaseLoad sends updates on a schedule, whether or not earlier ones have returned.
// Each names its lease's cached object, as an apiserver does.
type leaseLoad struct {
	*simulated
	// writers take the updates in turn. servers has them, and any others that watch.
	writers, servers []simulatedServer
	rate             int
	began            time.Time
	// idle has the leases that no update is in flight for.
	idle chan *example.Pod
	// writes has those that were applied, and unknown those whose commit hung.
	writes, refused, unknown, events delays
	calls                            sync.WaitGroup
}

// newLeaseLoad starts servers, of which the first so many will be written to, and watches the leases on each.
func newLeaseLoad(sim *simulated, rate, writers, servers int) *leaseLoad {
	l := &leaseLoad{simulated: sim, rate: rate}
	for range servers {
		l.servers = append(l.servers, sim.start(spannerstore.Config{}, tuning.Tuning{}))
	}
	// There are more leases than can be queued, so that the schedule never waits for one.
	l.writers, l.idle = l.servers[:writers], make(chan *example.Pod, min(rate*2, writers*11_000))
	pods.Fill(l.t, l.servers[0].kv, prefix, cap(l.idle), "")
	leases := pods.List(l.t, l.servers[0])
	for _, lease := range leases.Items {
		l.idle <- &lease
	}
	time.Sleep(3 * time.Second)
	l.began = time.Now()
	for _, server := range l.servers {
		go l.follow(pods.Watch(l.t, server, pods.Everything(leases.ResourceVersion)))
	}
	return l
}

func (l *leaseLoad) renew(server storage.Interface, lease *example.Pod) {
	sent, renewed := time.Now(), &example.Pod{}
	stamped := pods.Pod(lease.Name, strconv.FormatInt(int64(sent.Sub(l.began)), 10))
	err := server.GuaranteedUpdate(l.t.Context(), pods.Key(lease.Name), renewed, false, nil, pods.ReplaceWith(stamped, 0), lease)
	switch {
	case apierrors.IsTooManyRequests(err):
		l.refused.add(time.Since(sent))
		l.idle <- lease
	case err != nil:
		assert.ErrorContains(l.t, err, table.ErrUnknownOutcome.Error())
		l.unknown.add(time.Since(sent))
	default:
		l.writes.add(time.Since(sent))
		l.idle <- renewed
	}
}

// follow measures from the moment that each write was sent.
func (l *leaseLoad) follow(w watch.Interface) {
	for event := range w.ResultChan() {
		if !assert.Equal(l.t, watch.Modified, event.Type, "got %v", event.Object) {
			return
		}
		sent, err := strconv.ParseInt(event.Object.(*example.Pod).Spec.Hostname, 10, 64)
		assert.NoError(l.t, err)
		l.events.add(time.Since(l.began) - time.Duration(sent))
	}
}

// run returns, once every watcher has every write, the writes in flight at the end of each second.
func (l *leaseLoad) run(length time.Duration) (backlog []int) {
	sent, before := 0, len(l.spanner.Log())
	for millisecond := 1; millisecond <= int(length.Milliseconds()); millisecond++ {
		for ; sent < l.rate*millisecond/1000; sent++ {
			server, lease := l.writers[sent%len(l.writers)], <-l.idle
			l.calls.Go(func() { l.renew(server, lease) })
		}
		if time.Sleep(time.Millisecond); millisecond%1000 == 0 {
			backlog = append(backlog, cap(l.idle)-len(l.idle))
		}
	}
	l.calls.Wait()
	applied := len(slices.DeleteFunc(l.spanner.Log()[before:], func(change table.Change) bool { return !strings.HasPrefix(change.Key, prefix) }))
	testkit.Eventually(l.t, "every watcher has every write", func() bool { return l.events.count() == len(l.servers)*applied })
	return backlog
}

// repeat calls work from a goroutine of its own, with a pause between calls, until stop.
func repeat(pause time.Duration, work func()) (stop func()) {
	var worker sync.WaitGroup
	var stopped atomic.Bool
	worker.Go(func() {
		for ; !stopped.Load(); time.Sleep(pause) {
			work()
		}
	})
	return func() { stopped.Store(true); worker.Wait() }
}
