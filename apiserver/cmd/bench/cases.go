package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
)

const (
	manyClients = 64
	// The sizes of one round. They are counts, so that every store does the same work.
	concurrentCreates = 2000
	loneCreates       = 400
	watchedWrites     = 100
	consistentLists   = 25

	// pace is the pause after each list, and after each write that is not a test of throughput.
	pace          = 20 * time.Millisecond
	storedObjects = 20_000
	eventTimeout  = 30 * time.Second
)

// benchCase adds one sample a round to each of its figures.
type benchCase struct {
	name string
	run  func(ctx context.Context, servers pair, rounds int, measured samples) error
	// countsCalls is for a case that applies only to Spanner, behind a proxy.
	countsCalls bool
	// runAlone, in place of run, is for a case that starts its own servers, on the backend aloneOn.
	runAlone func(ctx context.Context, s settings, dir string, measured samples) error
	aloneOn  string
	// onRequest cases need more binaries, and run only if -cases matches them.
	onRequest bool
}

var cases = []benchCase{
	{name: "creates-64", run: createRate(&manyOnOne, 1, manyClients, concurrentCreates)},
	{name: "creates-64-both", run: createRate(&manyOnBoth, 2, manyClients, concurrentCreates)},
	{name: "creates-1", run: createRate(&loneClient, 1, 1, loneCreates)},
	{name: "watch", run: watchLatency},
	{name: "list", run: listLatency(&idleListOnSame, 0)},
	{name: "list-other", run: listLatency(&idleListOnOther, 1)},
	{name: "memory", run: memoryAndRestart},
	{name: "idle", run: idleCalls, countsCalls: true},
	{name: "tenants-shared", runAlone: idleTenants(&residentWithTenants, 1), aloneOn: endpointName},
	{name: "tenants-apart", runAlone: idleTenants(&residentWithConnections, watchesPerTenant), aloneOn: endpointName},
	{name: "cluster-1", run: podLives(&clusterOnOne, 1), onRequest: true},
	{name: "cluster-2", run: podLives(&clusterOnBoth, 2), onRequest: true},
	{name: "sizing", runAlone: measureCosts, aloneOn: spannerName, onRequest: true},
}

func caseNames() (names []string) {
	for _, c := range cases {
		names = append(names, c.name)
	}
	return names
}

func createRate(rate *figure, apiservers, clients, objects int) func(context.Context, pair, int, samples) error {
	return func(ctx context.Context, servers pair, rounds int, measured samples) error {
		if err := createMany(ctx, servers[:apiservers], clients, objects/10); err != nil {
			return fmt.Errorf("warming up: %w", err)
		}
		for range rounds {
			started := time.Now()
			if err := createMany(ctx, servers[:apiservers], clients, objects); err != nil {
				return err
			}
			measured.add(rate, float64(objects)/time.Since(started).Seconds())
		}
		return nil
	}
}

// watchLatency writes to the first server, and watches on both.
func watchLatency(ctx context.Context, servers pair, rounds int, measured samples) error {
	last, err := servers[0].create(ctx, newConfigMap())
	if err != nil {
		return err
	}
	var watches [len(servers)]watch.Interface
	for i, s := range servers {
		if watches[i], err = s.core.ConfigMaps(namespace).Watch(ctx, metav1.ListOptions{ResourceVersion: last.ResourceVersion}); err != nil {
			return err
		}
		defer watches[i].Stop()
	}
	for range rounds {
		var delays [len(servers)][]float64
		for range watchedWrites {
			object, sent := newConfigMap(), time.Now()
			group, ctx := errgroup.WithContext(ctx)
			for i, w := range watches {
				group.Go(func() error {
					err := awaitAdded(ctx, w, object.Name)
					delays[i] = append(delays[i], millisecondsSince(sent))
					return err
				})
			}
			group.Go(func() error {
				_, err := servers[0].create(ctx, object)
				return err
			})
			if err := group.Wait(); err != nil {
				return err
			}
			// A fixed pause would keep step with a store that polls.
			time.Sleep(wait.Jitter(pace/2, 2))
		}
		measured.add(&eventOnSame, median(delays[0]))
		measured.add(&eventOnOther, median(delays[1]))
	}
	return nil
}

func awaitAdded(ctx context.Context, w watch.Interface, name string) error {
	select {
	case event := <-w.ResultChan():
		if object, ok := event.Object.(*corev1.ConfigMap); !ok || event.Type != watch.Added || object.Name != name {
			return fmt.Errorf("waiting for %s to be added, the watch gave %v", name, event)
		}
		return nil
	case <-time.After(eventTimeout):
		return fmt.Errorf("no event for %s within %s", name, eventTimeout)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// listLatency lists Secrets, which nobody writes, on one server while the first writes ConfigMaps.
// So the watch cache of Secrets is always behind, and each list has to wait for it.
func listLatency(latency *figure, listing int) func(context.Context, pair, int, samples) error {
	return func(ctx context.Context, servers pair, rounds int, measured samples) error {
		return listWhileWriting(ctx, servers[0], servers[listing], rounds, func(p50 float64) { measured.add(latency, p50) })
	}
}

func listWhileWriting(ctx context.Context, writer, lister *server, rounds int, report func(p50 float64)) error {
	group, ctx := errgroup.WithContext(ctx)
	listed := make(chan struct{})
	group.Go(func() error {
		for {
			if _, err := writer.create(ctx, newConfigMap()); err != nil {
				return err
			}
			select {
			case <-listed:
				return nil
			case <-time.After(pace / 2):
			}
		}
	})
	group.Go(func() error {
		defer close(listed)
		for range rounds {
			var delays []float64
			for range consistentLists {
				time.Sleep(pace)
				sent := time.Now()
				if _, err := lister.core.Secrets(namespace).List(ctx, metav1.ListOptions{}); err != nil {
					return err
				}
				delays = append(delays, millisecondsSince(sent))
			}
			report(median(delays))
		}
		return nil
	})
	return group.Wait()
}

// memoryAndRestart fills the store, measures both servers, and then restarts one in each round.
func memoryAndRestart(ctx context.Context, servers pair, rounds int, measured samples) error {
	if err := createMany(ctx, servers[:1], manyClients, storedObjects-1); err != nil {
		return err
	}
	last, err := servers[0].create(ctx, newConfigMap())
	if err != nil {
		return err
	}
	for _, s := range servers {
		if err := s.awaitCached(ctx, last); err != nil {
			return err
		}
		resident, live, err := s.memory(ctx)
		if err != nil {
			return err
		}
		measured.add(&residentAfterWrites, resident)
		measured.add(&heapAfterWrites, live)
	}
	s := servers[1]
	for range rounds {
		s.process.Kill()
		started := time.Now()
		if err := s.start(ctx); err != nil {
			return err
		}
		if err := s.awaitCached(ctx, last); err != nil {
			return err
		}
		measured.add(&timeToReady, time.Since(started).Seconds())
		resident, _, err := s.memory(ctx)
		if err != nil {
			return err
		}
		measured.add(&residentAfterRestart, resident)
	}
	return nil
}

// awaitCached waits until the watch cache serves object. A cache that is not full refuses a list with a selector.
func (s *server) awaitCached(ctx context.Context, object *corev1.ConfigMap) error {
	options := metav1.ListOptions{ResourceVersion: "0", FieldSelector: "metadata.name=" + object.Name}
	var refusal error
	err := wait.PollUntilContextTimeout(ctx, pace, 2*time.Minute, true, func(ctx context.Context) (bool, error) {
		var list corev1.ConfigMapList
		refusal = s.core.RESTClient().Get().Namespace(namespace).Resource("configmaps").
			VersionedParams(&options, scheme.ParameterCodec).MaxRetries(0).Do(ctx).Into(&list)
		return len(list.Items) == 1, nil
	})
	if err != nil {
		return fmt.Errorf("the watch cache did not catch up: %w", errors.Join(err, refusal))
	}
	return nil
}

// idleCalls takes one sample, long enough for an apiserver to renew each of its leases twice.
func idleCalls(ctx context.Context, servers pair, _ int, measured samples) error {
	const settle, period = 2 * time.Second, 20 * time.Second
	pause(ctx, settle)
	calls := servers[0].store.proxy.Record(func() { pause(ctx, period) })
	measured.add(&callsWhileIdle, float64(len(calls))/period.Seconds()/float64(len(servers)))
	return ctx.Err()
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

func millisecondsSince(t time.Time) float64 {
	return float64(time.Since(t)) / float64(time.Millisecond)
}
