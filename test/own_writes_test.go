package test

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

// controller updates one object, and watches it as a watch cache does.
type controller struct {
	t      *testing.T
	store  storage.Interface
	object *example.Pod
	events watch.Interface
}

func newController(t *testing.T, server simulatedServer, name string) *controller {
	c := &controller{t: t, store: pods.NewStore(t, server.backend, "/"+name)}
	c.object = pods.Create(t, c.store, name, "")
	options := pods.Everything(c.object.ResourceVersion)
	options.ProgressNotify = true
	c.events = pods.Watch(t, c.store, options)
	return c
}

// update returns how long the answer took, and how much longer the event.
func (c *controller) update(padding string) (answer, event time.Duration) {
	sent, updated := time.Now(), &example.Pod{}
	change := pods.ReplaceWith(pods.Pod(c.object.Name, sent.String()+padding), 0)
	assert.NoError(c.t, c.store.GuaranteedUpdate(c.t.Context(), pods.Key(c.object.Name), updated, false, nil, change, c.object))
	c.object, answer = updated, time.Since(sent)
	for next := range c.events.ResultChan() {
		if next.Type != watch.Bookmark {
			break
		}
	}
	return answer, time.Since(sent) - answer
}

// keepUpdating runs a controller on each server, for so long.
func keepUpdating(t *testing.T, servers []simulatedServer, length time.Duration, padding string) (answers, events *delays) {
	answers, events = &delays{}, &delays{}
	var running sync.WaitGroup
	for i, server := range servers {
		c := newController(t, server, fmt.Sprint("controller-", i))
		running.Go(func() {
			time.Sleep(time.Second)
			for end := time.Now().Add(length); time.Now().Before(end); time.Sleep(wait.Jitter(5*ms, 2)) {
				answer, event := c.update(padding)
				answers.add(answer)
				events.add(event)
			}
		})
	}
	running.Wait()
	return answers, events
}

func startServers(sim *simulated, count int) (servers []simulatedServer) {
	for range count {
		servers = append(servers, sim.start(spannerstore.Config{}, tuning.Tuning{}))
	}
	return servers
}

func TestScaleUpdatesComeWithTheirEvents(t *testing.T) {
	for _, c := range []struct {
		servers int
		read    time.Duration
		// reads is how many round trips the wait for the event may add to an update's read and commit.
		reads float64
	}{{1, 4 * ms, 0.5}, {3, 4 * ms, 4}, {1, 9 * ms, 0.75}, {3, 9 * ms, 4}} {
		t.Run(fmt.Sprintf("%d servers, reads of %s", c.servers, c.read), func(t *testing.T) {
			config := fakespanner.Production
			config.ReadLatency, config.Partitions = c.read, 4
			inSimulation(t, config, func(t *testing.T, sim *simulated) {
				servers := startServers(sim, c.servers)
				before := callsOf(servers...)
				answers, events := keepUpdating(t, servers, 10*time.Second, "")
				calls := callsOf(servers...)
				each := func(tag string) float64 { return float64(calls[tag]-before[tag]) / float64(answers.count()) }
				t.Logf("answer %s; the event after it %s; for each update %.2f reads of the heads and %.2f direct ones", answers, events, each("heads"), each(table.DirectReadTag))
				assert.Zero(t, events.percentile(99))
				assert.Less(t, answers.percentile(50), config.CommitLatency+time.Duration((1+c.reads)*float64(c.read)))
			})
		})
	}
}

func TestScaleReadingAheadOfTheStreamHasABudget(t *testing.T) {
	const servers, length, budget = 3, 40 * time.Second, 20e6 + 40*1e6
	config := fakespanner.Production
	config.Partitions = 4
	inSimulation(t, config, func(t *testing.T, sim *simulated) {
		running := startServers(sim, servers)
		answers, _ := keepUpdating(t, running, length, strings.Repeat("x", 50_000))
		require.Greater(t, float64(answers.count())*100_000/servers, budget, "the load would fit the budget")
		for _, server := range running {
			assert.InEpsilon(t, budget, server.client.Traffic().Bytes[table.DirectReadTag], 0.1)
		}
	})
}
