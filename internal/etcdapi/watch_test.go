package etcdapi_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

func (c *cluster) next(w clientv3.WatchChan) clientv3.WatchResponse {
	c.Helper()
	select {
	case response, open := <-w:
		require.True(c, open, "the watch ended")
		return response
	case <-time.After(testkit.Patience):
		require.FailNow(c, "the watch is silent")
		return clientv3.WatchResponse{}
	}
}

func (c *cluster) events(w clientv3.WatchChan, count int) (events []*clientv3.Event) {
	c.Helper()
	for len(events) < count {
		response := c.next(w)
		require.NoError(c, response.Err())
		events = append(events, response.Events...)
	}
	require.Len(c, events, count)
	return events
}

func (c *cluster) awaitProgress(w clientv3.WatchChan, goal int64) time.Duration {
	c.Helper()
	started := time.Now()
	for reached := int64(0); reached != goal; {
		response := c.next(w)
		require.True(c, response.IsProgressNotify())
		reached = response.Header.Revision
		require.LessOrEqual(c, reached, goal)
	}
	return time.Since(started)
}

func TestProgressReachesAnotherReplicasWrite(t *testing.T) {
	simulate(t, func(c *cluster) {
		here, there := c.client("", c.start(spannerstore.EtcdConfig{})), c.client("", c.start(spannerstore.EtcdConfig{}))
		w := here.Watch(c.Context(), "/secrets/", clientv3.WithPrefix(), clientv3.WithProgressNotify())

		written := c.put(there, "/pods/a", "")
		for range 2 {
			require.NoError(c, here.RequestProgress(c.Context()))
			require.Less(c, c.awaitProgress(w, written), 50*ms, "on request, news or not")
		}

		written = c.put(there, "/pods/a", "")
		_, err := here.Get(c.Context(), "/secrets")
		require.NoError(c, err)
		require.Less(c, c.awaitProgress(w, written), 50*ms, "after a read of the resource's own key")

		for _, key := range []string{"/secrets/shop/login", "/secrets/unscoped"} {
			written = c.put(there, "/pods/a", "")
			conflict, err := here.Txn(c.Context()).If(clientv3.Compare(clientv3.ModRevision(key), "=", 1)).Then(clientv3.OpPut(key, "")).Commit()
			require.NoError(c, err)
			require.Equal(c, written, conflict.Header.Revision)
			require.Less(c, c.awaitProgress(w, written), 50*ms, "after a conflict on one of its objects")
		}

		written = c.put(there, "/pods/a", "")
		require.LessOrEqual(c, c.awaitProgress(w, written), spannerstore.DefaultProgressInterval, "on the timer")
	})
}

func TestWatchFromTheFutureReportsNoEarlierProgress(t *testing.T) {
	simulate(t, func(c *cluster) {
		client := c.client("", c.start(spannerstore.EtcdConfig{}))
		start := c.put(client, "/k", "past") + int64(time.Minute)
		w := client.Watch(c.Context(), "/k", clientv3.WithRev(start), clientv3.WithProgressNotify())
		c.put(client, "/k", "too early")
		require.NoError(c, client.RequestProgress(c.Context()))
		time.Sleep(61 * time.Second)
		c.put(client, "/k", "in time")
		require.Equal(c, "in time", string(c.next(w).Events[0].Kv.Value))
	})
}

func TestNewReplicaReplaysFromTheFloor(t *testing.T) {
	simulate(t, func(c *cluster) {
		old := c.client("", c.start(spannerstore.EtcdConfig{}))
		c.put(old, "/k", "one")
		floor := c.put(old, "/k", "two")
		_, err := old.Compact(c.Context(), floor)
		require.NoError(c, err)

		client := c.client("", c.start(spannerstore.EtcdConfig{}))
		refused := c.next(client.Watch(c.Context(), "/k", clientv3.WithRev(floor-1)))
		require.ErrorIs(c, refused.Err(), rpctypes.ErrCompacted)
		require.Equal(c, floor, refused.CompactRevision)
		event := c.events(client.Watch(c.Context(), "/k", clientv3.WithRev(floor), clientv3.WithPrevKV()), 1)[0]
		require.Equal(c, "one two", string(event.PrevKv.Value)+" "+string(event.Kv.Value))
	})
}

func TestResetEndsWatchesAsCompacted(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{})
		client := c.client("", r)
		w := client.Watch(c.Context(), "/k")
		_, err := maintain.Reset(c.Context(), r.store, "a test")
		require.NoError(c, err)
		ended := c.next(w)
		require.ErrorIs(c, ended.Err(), rpctypes.ErrCompacted)

		c.put(client, "/k", "after")
		c.events(client.Watch(c.Context(), "/k", clientv3.WithRev(ended.CompactRevision)), 1)
	})
}

func TestRevisionsFromBeforeAnImportAreCompacted(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{})
		client := c.client("", r)
		before := c.put(client, "/other/k", "")
		require.NoError(c, c.command().Claim("/imported/", engine.Importing).Finish(c.Context()))

		_, err := client.Get(c.Context(), "/imported/k", clientv3.WithRev(before))
		require.ErrorIs(c, err, rpctypes.ErrCompacted)
		refused := c.next(client.Watch(c.Context(), "/imported/k", clientv3.WithRev(before+1)))
		require.ErrorIs(c, refused.Err(), rpctypes.ErrCompacted)
		c.put(client, "/imported/k", "")
		c.events(client.Watch(c.Context(), "/imported/k", clientv3.WithRev(refused.CompactRevision)), 1)
		c.events(client.Watch(c.Context(), "/other/k", clientv3.WithRev(before)), 1)
	})
}

func TestWatchLeavesAReplicaThatIsCutOff(t *testing.T) {
	simulate(t, func(c *cluster) {
		a, b := c.start(spannerstore.EtcdConfig{}), c.start(spannerstore.EtcdConfig{})
		client := c.client("", a)
		w := client.Watch(c.Context(), "/k")
		client.SetEndpoints(a.address, b.address)
		// With nothing left to fetch, only the silence shows that something is wrong.
		time.Sleep(time.Second)
		a.spanner.Freeze(time.Hour)
		c.put(c.client("", b), "/k", "v")
		c.events(w, 1)
	})
}

func TestApiserverOpensFewWatchStreamsWhileSpannerIsDown(t *testing.T) {
	simulate(t, func(c *cluster) {
		const resources, outage = 60, 5 * time.Minute
		r := c.start(withTenants)
		var watches []clientv3.WatchChan
		for range resources {
			watches = append(watches, c.client("down", r).Watch(c.Context(), "/down/k"))
		}
		streams := func() float64 {
			return c.metric("endpoint_requests_total", map[string]string{"tenant": "down", "method": "Watch"})
		}
		before := streams()
		r.spanner.Freeze(outage)
		time.Sleep(outage)
		require.Less(c, (streams()-before)/outage.Seconds(), 4.0, "streams a second")

		recovered := time.Now()
		c.put(c.client("down", r), "/down/k", "")
		for _, w := range watches {
			c.events(w, 1)
		}
		require.Less(c, time.Since(recovered), 3*time.Second)
	})
}

// A controller that retries at once, as the finalizer of a CustomResourceDefinition does, must find its own update in its informer.
func TestUpdateGetsItsEventBeforeItsAnswer(t *testing.T) {
	for name, within := range map[string]time.Duration{"the same connection": 50 * ms, "another replica": 130 * ms} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(c *cluster) {
				const resource, updates = "/registry/apiextensions.k8s.io/customresourcedefinitions/", 50
				const key = resource + "widgets.example.com"
				writer, other := c.client("", c.start(spannerstore.EtcdConfig{})), c.client("", c.start(spannerstore.EtcdConfig{}))
				watcher := writer
				if name == "another replica" {
					watcher = other
				}
				defer c.repeat(1, func(ctx context.Context, _ int) {
					_, _ = other.Put(ctx, "/registry/pods/ns/a", "") // The last is cancelled.
					time.Sleep(200 * ms)
				})()
				last := c.put(writer, key, "")
				w := watcher.Watch(c.Context(), resource, clientv3.WithPrefix(), clientv3.WithRev(last+1), clientv3.WithProgressNotify())
				time.Sleep(time.Second)
				for range updates {
					sent := time.Now()
					updated, err := writer.Txn(c.Context()).If(clientv3.Compare(clientv3.ModRevision(key), "=", last)).Then(clientv3.OpPut(key, "")).Commit()
					require.NoError(c, err)
					answered := time.Now()
					last = updated.Header.Revision
					c.events(w, 1)
					require.Less(c, time.Since(answered), 5*ms, "the controller's first retry")
					require.Less(c, answered.Sub(sent), within)
				}
			})
		})
	}
}

func TestOnlyADefinitionWaitsLongForItsEvent(t *testing.T) {
	testkit.QuietLogs(t)
	for resource, waits := range map[string]bool{"/registry/apiextensions.k8s.io/customresourcedefinitions/": true, "/registry/namespaces/": false} {
		testkit.InVirtualTime(t, func(t *testing.T) {
			slow := fakespanner.Production
			slow.ReadLatency = 150 * ms
			c, key := newCluster(t, slow), resource+"name"
			client := c.client("", c.start(spannerstore.EtcdConfig{}))
			last := c.put(client, key, "")
			w := client.Watch(c.Context(), resource, clientv3.WithPrefix(), clientv3.WithRev(last+1), clientv3.WithProgressNotify())
			time.Sleep(10 * time.Second)
			var longest time.Duration
			for range 20 {
				updated, err := client.Txn(c.Context()).If(clientv3.Compare(clientv3.ModRevision(key), "=", last)).Then(clientv3.OpPut(key, "")).Commit()
				require.NoError(c, err)
				answered := time.Now()
				last = updated.Header.Revision
				c.events(w, 1)
				longest = max(longest, time.Since(answered))
			}
			require.Equal(c, waits, longest < 5*ms, "%s: %s", resource, longest)
		})
	}
}

// rawWatch is a stream that reads only when it is told to.
type rawWatch struct {
	*cluster
	pb.Watch_WatchClient
}

func (c *cluster) rawWatch(ctx context.Context, client *clientv3.Client) rawWatch {
	stream, err := pb.NewWatchClient(client.ActiveConnection()).Watch(ctx)
	require.NoError(c, err)
	return rawWatch{c, stream}
}

func (w rawWatch) receive() *pb.WatchResponse {
	response, err := w.Recv()
	require.NoError(w.T, err)
	return response
}

func (w rawWatch) create(request *pb.WatchCreateRequest) *pb.WatchResponse {
	require.NoError(w.T, w.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}}))
	return w.receive()
}

func TestWatchIDsAndCancellation(t *testing.T) {
	simulate(t, func(c *cluster) {
		client := c.client("", c.start(spannerstore.EtcdConfig{}))
		w := c.rawWatch(c.Context(), client)
		require.EqualValues(c, 1, w.create(&pb.WatchCreateRequest{Key: []byte("/a"), WatchId: 1}).WatchId)
		require.Contains(c, w.create(&pb.WatchCreateRequest{Key: []byte("/a"), WatchId: 1}).CancelReason, "duplicate")
		require.Contains(c, w.create(&pb.WatchCreateRequest{Key: []byte("/b"), RangeEnd: []byte("/a")}).CancelReason, "empty")
		require.EqualValues(c, 0, w.create(&pb.WatchCreateRequest{Key: []byte("/b")}).WatchId)
		require.EqualValues(c, 2, w.create(&pb.WatchCreateRequest{Key: []byte("/c")}).WatchId)

		require.NoError(c, w.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: 1}}}))
		require.True(c, w.receive().Canceled)
		require.NoError(c, w.CloseSend())
		c.put(client, "/a", "")
		c.put(client, "/c", "")
		require.EqualValues(c, 2, w.receive().WatchId)
	})
}

func TestSlowWatchDelaysNobodyAndMissesNothing(t *testing.T) {
	simulate(t, func(c *cluster) {
		const count, size = 40, 400 << 10
		c.historyBytes = 2 << 20
		r := c.start(spannerstore.EtcdConfig{})
		slow, client := c.rawWatch(c.Context(), c.client("", r)), c.client("", r)
		slow.create(&pb.WatchCreateRequest{Key: []byte("/k"), Fragment: true})
		prompt := client.Watch(c.Context(), "/k")
		for range count {
			c.put(client, "/k", strings.Repeat("v", size))
			started := time.Now()
			c.events(prompt, 1)
			require.Less(c, time.Since(started), 50*ms)
		}
		for seen := 0; seen < count; {
			response := slow.receive()
			require.Less(c, len(response.Events)*size, 1536<<10, "a response is larger than one of etcd's fragments")
			for _, event := range response.Events {
				require.EqualValues(c, c.fake.Log()[seen].Revision, event.Kv.ModRevision)
				seen++
			}
		}
	})
}
