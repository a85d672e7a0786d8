package etcdapi_test

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/etcdapi"
	"github.com/spannerstore/spannerstore/internal/table"
)

// These tests count what a replica takes in. `make test-tenants` measures a real one's memory.

const (
	mib = 1 << 20
	// The least share has this much for answers.
	answerRoom = etcdapi.LeastTenantMemoryBytes / 4
)

var withLittleMemory = spannerstore.EtcdConfig{Tenants: true, TenantMemoryBytes: etcdapi.LeastTenantMemoryBytes}

func (c *cluster) charged(tenant string) float64 {
	return c.metric("endpoint_memory_bytes", map[string]string{"tenant": tenant})
}

// askWithoutReading makes a call, and never takes its answer.
func askWithoutReading(ctx context.Context, client *clientv3.Client, request *pb.RangeRequest) error {
	stream, err := client.ActiveConnection().NewStream(ctx, &grpc.StreamDesc{}, pb.KV_Range_FullMethodName, grpc.WaitForReady(true))
	if err != nil {
		return err
	}
	return stream.SendMsg(request)
}

func (c *cluster) requireUnhindered(client *clientv3.Client) {
	c.Helper()
	started := time.Now()
	c.put(client, "/quiet/k", strings.Repeat("v", 10<<10))
	succeeds(client.Get(c.Context(), "/quiet/", clientv3.WithPrefix()))(c)
	require.Less(c, time.Since(started), 100*ms)
}

func TestAnswersThatAreNotTakenStayCharged(t *testing.T) {
	for tag, request := range map[string]*pb.RangeRequest{
		"get":  {Key: []byte("/deaf/00000")},
		"list": {Key: []byte("/deaf/"), RangeEnd: []byte("/deaf0")},
	} {
		simulate(t, func(c *cluster) {
			r := c.start(withLittleMemory)
			c.fill(r, "/deaf/", 3, mib)
			c.smallWindows = true
			deaf, sibling := c.client("deaf", r), c.client("deaf", r)
			for range 40 {
				require.NoError(c, askWithoutReading(c.Context(), deaf, request))
			}
			time.Sleep(time.Second)
			read := r.spanner.Traffic().Bytes[tag]
			require.Greater(c, read, int64(answerRoom/2))
			require.Less(c, read, int64(answerRoom+mib))
			c.requireUnhindered(c.client("quiet", r))

			// The tenant's other apiservers get the memory back before a leader would lose its lease.
			started := time.Now()
			succeeds(sibling.Get(c.Context(), "/deaf/00000"))(c)
			require.Less(c, time.Since(started), 10*time.Second)
			require.NoError(c, deaf.Close())
			require.NoError(c, sibling.Close())
			time.Sleep(2 * time.Second)
			require.Zero(c, c.charged("deaf"))
		})
	}
}

func TestEventsThatAreNotTakenStayChargedAndNoneIsLost(t *testing.T) {
	simulate(t, func(c *cluster) {
		const streams, writes = 30, 3
		r := c.start(withLittleMemory)
		c.smallWindows = true
		client := c.client("slow", r)
		var slow []rawWatch
		for i := range streams {
			slow = append(slow, c.rawWatch(c.Context(), client))
			slow[i].create(&pb.WatchCreateRequest{Key: []byte("/slow/k")})
		}
		sent := func() float64 { return c.metric("endpoint_sent_bytes_total", map[string]string{"tenant": "slow"}) }
		before := sent()
		for range writes {
			c.put(client, "/slow/k", strings.Repeat("v", mib))
		}
		time.Sleep(time.Second)
		require.Less(c, sent()-before, float64(answerRoom))

		var reading sync.WaitGroup
		for _, w := range slow {
			reading.Go(func() {
				for _, change := range c.fake.Log() {
					if response, err := w.Recv(); assert.NoError(c, err) {
						assert.EqualValues(c, change.Revision, response.Events[0].Kv.ModRevision)
					}
				}
			})
		}
		reading.Wait()
	})
}

func TestStreamThatIsNeitherReadNorServedKeepsNothing(t *testing.T) {
	simulate(t, func(c *cluster) {
		c.smallWindows = true
		r := c.start(withTenants)
		client := c.client("stuck", r)
		w := c.rawWatch(c.Context(), client)
		w.create(&pb.WatchCreateRequest{Key: []byte("/stuck/k")})
		c.put(client, "/stuck/k", strings.Repeat("v", mib))
		time.Sleep(time.Second)
		require.Greater(c, c.charged("stuck"), float64(mib))
		// The replica may have ended the stream before all of this has gone.
		_ = w.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: make([]byte, mib)}}})
		time.Sleep(time.Second)
		require.Less(c, c.charged("stuck"), float64(mib))
	})
}

func TestRequestsWaitOutsideUntilThereIsRoom(t *testing.T) {
	simulate(t, func(c *cluster) {
		const writes = 30
		r := c.start(withLittleMemory)
		client, value := c.client("large", r), strings.Repeat("v", mib)
		c.put(client, "/large/first", "")
		received := func() float64 { return c.metric("endpoint_received_bytes_total", map[string]string{"tenant": "large"}) }
		before := received()
		r.spanner.Freeze(time.Second)
		var writing sync.WaitGroup
		for i := range writes {
			writing.Go(func() { assert.NoError(c, fails(client.Put(c.Context(), fmt.Sprint("/large/", i), value))) })
		}
		synctest.Wait()
		require.Less(c, received()-before, float64(etcdapi.LeastTenantMemoryBytes/8))
		writing.Wait()
	})
}

func TestAbandonedWritesLeaveTheQueue(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(withTenants)
		hasty, quiet, value := c.client("hasty", r), c.client("quiet", r), strings.Repeat("v", 1900<<10)
		c.put(hasty, "/hasty/first", "")
		r.spanner.Freeze(5 * time.Second)
		stop := c.repeat(5, func(ctx context.Context, id int) {
			ctx, cancel := context.WithTimeout(ctx, 100*ms)
			defer cancel()
			_, _ = hasty.Put(ctx, fmt.Sprint("/hasty/", id), value)
		})
		time.Sleep(3 * time.Second)
		require.LessOrEqual(c, c.metric("queued_writes", nil), 6.0)
		stop()
		c.put(quiet, "/quiet/k", value)
	})
}

func TestAnswerLargerThanTheShareIsWhole(t *testing.T) {
	simulate(t, func(c *cluster) {
		const count = 2 * answerRoom / (256 << 10)
		r := c.start(withLittleMemory)
		client := c.client("whole", r)
		var writes []table.Write
		for i := range count {
			writes = append(writes, table.Write{Key: fmt.Sprintf("/whole/%05d", i), Value: []byte(strings.Repeat(fmt.Sprintf("%04d", i), 64<<10))})
		}
		succeeds(r.store.WriteAll(c.Context(), writes))(c)
		listed := succeeds(client.Get(c.Context(), "/whole/", clientv3.WithPrefix()))(c)
		deleted := succeeds(client.Delete(c.Context(), "/whole/", clientv3.WithPrefix(), clientv3.WithPrevKV()))(c)
		require.EqualValues(c, count, listed.Count)
		for i, write := range writes {
			require.True(c, bytes.Equal(write.Value, listed.Kvs[i].Value), i)
			require.True(c, bytes.Equal(write.Value, deleted.PrevKvs[i].Value), i)
		}
	})
}

func TestConnectionsPastTheShareAreRefused(t *testing.T) {
	simulate(t, func(c *cluster) {
		r, ready := c.start(withLittleMemory), 0
		client := c.client("many", r)
		// Open calls are charged as connections are, and are quicker to make.
		for refused := false; !refused; {
			response := c.rawWatch(c.Context(), client)
			// Recv reports a stream that was refused.
			_ = response.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("/many/k")}}})
			created, err := response.Recv()
			refused = err != nil || created.Canceled
			ready++
		}
		require.InDelta(c, etcdapi.LeastTenantMemoryBytes/2/(32<<10), ready, 10)
		late := c.client("many", r).ActiveConnection()
		late.Connect()
		time.Sleep(100 * ms)
		require.NotEqual(c, connectivity.Ready, late.GetState())
		require.Positive(c, c.metric("endpoint_refusals_total", map[string]string{"tenant": "many", "reason": "memory"}))
		c.requireUnhindered(c.client("quiet", r))
	})
}

func TestRequestThatWouldSwellWhenDecodedIsRefused(t *testing.T) {
	simulate(t, func(c *cluster) {
		client := pb.NewKVClient(c.client("", c.start(spannerstore.EtcdConfig{})).ActiveConnection())
		swelling := &pb.TxnRequest{Compare: make([]*pb.Compare, 100_000)}
		nested := &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestTxn{RequestTxn: swelling}}}}
		for _, request := range []*pb.TxnRequest{swelling, nested} {
			require.ErrorIs(c, fails(client.Txn(c.Context(), request)), rpctypes.ErrGRPCRequestTooLarge)
		}
	})
}

func TestDeletesOfLargeValuesDelayAnotherTenantByAtMostACommit(t *testing.T) {
	simulate(t, func(c *cluster) {
		const count = 24
		old := c.start(withTenants)
		c.put(c.client("heavy", old), "/heavy/first", "")
		c.fill(old, "/heavy/", count, mib)
		old.Close()
		// This replica has never seen the values.
		r := c.start(withTenants)
		heavy, quiet := c.client("heavy", r), c.client("quiet", r)
		c.put(quiet, "/quiet/k", "")
		slowest := func() (slowest time.Duration) {
			for range 50 {
				started := time.Now()
				c.put(quiet, "/quiet/k", "")
				slowest = max(slowest, time.Since(started))
			}
			return slowest
		}
		alone := slowest()
		var deleting sync.WaitGroup
		defer deleting.Wait()
		for i := range count {
			deleting.Go(func() { assert.NoError(c, fails(heavy.Delete(c.Context(), fmt.Sprintf("/heavy/%05d", i)))) })
		}
		beside := slowest()
		t.Logf("the slowest write took %s, and %s alone", beside, alone)
		require.LessOrEqual(c, beside, 2*alone)
	})
}

func TestFloodOfExpiriesDoesNotDelayAnotherTenants(t *testing.T) {
	for _, flood := range []struct{ keys, size int }{{10_000, 0}, {100, mib}} {
		simulate(t, func(c *cluster) {
			const ttl = 30 * time.Second
			r := c.start(withTenants)
			quiet, due, value := c.client("quiet", r), time.Now().Add(ttl), make([]byte, flood.size)
			c.put(c.client("flood", r), "/flood/first", "")
			for written := 0; written < flood.keys; {
				writes := make([]table.Write, min(flood.keys/10, 500))
				for i := range writes {
					writes[i] = table.Write{Key: fmt.Sprint("/flood/", written), Value: value, TTL: time.Until(due)}
					written++
				}
				succeeds(r.store.WriteAll(c.Context(), writes))(c)
			}
			deadlines := map[string]time.Time{}
			for i := range 4 {
				seconds := int64(time.Until(due).Seconds()) + int64(i)
				c.put(quiet, fmt.Sprint("/quiet/", i), "", clientv3.WithLease(clientv3.LeaseID(seconds)))
				deadlines[fmt.Sprint("/quiet/", i)] = time.Now().Add(time.Duration(seconds) * time.Second)
			}
			time.Sleep(time.Minute)
			deleted, latest := 0, time.Duration(0)
			for _, change := range c.fake.Log() {
				if change.Kind == table.Deleted {
					deleted++
				}
				if deadline, isQuiet := deadlines[change.Key]; isQuiet && change.Kind == table.Deleted {
					latest = max(latest, change.Revision.Timestamp().Time().Sub(deadline))
				}
			}
			t.Logf("beside %d keys of %d bytes, the latest was %s late", flood.keys, flood.size, latest)
			require.Equal(c, flood.keys+len(deadlines), deleted)
			require.Less(c, latest, 2*time.Second)
		})
	}
}
