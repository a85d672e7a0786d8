package etcdapi_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apiserver/pkg/storage/etcd3"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

// fill writes keys 0 to count-1 under prefix, behind the endpoint's back.
func (c *cluster) fill(r *replica, prefix string, count, size int) {
	writes := make([]table.Write, count)
	for i := range writes {
		writes[i] = table.Write{Key: fmt.Sprintf("%s%05d", prefix, i), Expect: table.AnyRevision, Value: make([]byte, size)}
	}
	_, err := r.store.WriteAll(c.Context(), writes)
	require.NoError(c, err)
}

func TestWhatCannotBeServedIsRefusedByName(t *testing.T) {
	simulate(t, func(c *cluster) {
		client, ctx := c.client("", c.start(spannerstore.EtcdConfig{})), c.Context()
		put, absent := clientv3.OpPut("/k", "v"), clientv3.Compare(clientv3.ModRevision("/k"), "=", 0)
		ifThen := func(condition clientv3.Cmp, ops ...clientv3.Op) clientv3.Op {
			return clientv3.OpTxn([]clientv3.Cmp{condition}, ops, nil)
		}
		refused := func(name string, err error) {
			require.Equal(c, codes.Unimplemented, status.Code(err), name)
			require.ErrorContains(c, err, name)
		}
		for name, op := range map[string]clientv3.Op{
			"on several keys":          ifThen(absent, clientv3.OpPut("/other", "v")),
			"a transaction on several": clientv3.OpTxn([]clientv3.Cmp{absent}, []clientv3.Op{put}, []clientv3.Op{clientv3.OpGet("/other")}),
			"several operations":       ifThen(absent, put, clientv3.OpDelete("/k")),
			"on a range":               ifThen(absent, clientv3.OpDelete("/k", clientv3.WithPrefix())),
			"nested":                   ifThen(absent, ifThen(absent, put)),
			"a past revision":          ifThen(absent, clientv3.OpGet("/k", clientv3.WithRev(1))),
			"of a version":             ifThen(clientv3.Compare(clientv3.Version("/k"), "<", 2), put),
			"of a creation revision":   ifThen(clientv3.Compare(clientv3.CreateRevision("/k"), "<", 2), put),
			"of a lease":               ifThen(clientv3.Compare(clientv3.LeaseValue("/k"), "=", 0), put),
			"keeps the old value":      clientv3.OpPut("/k", "", clientv3.WithIgnoreValue()),
			"sorting":                  clientv3.OpGet("/", clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByKey, clientv3.SortDescend)),
			"revision filters":         clientv3.OpGet("/", clientv3.WithPrefix(), clientv3.WithMinModRev(1)),
		} {
			_, err := client.Do(ctx, op)
			refused(name, err)
		}
		_, err := client.KeepAliveOnce(ctx, 1)
		refused("LeaseKeepAlive", err)
		_, err = client.Revoke(ctx, 1)
		refused("LeaseRevoke", err)
		_, err = client.MemberRemove(ctx, 1)
		refused("MemberRemove", err)
		_, err = client.UserList(ctx)
		refused("Auth", err)
		_, err = pb.NewLeaseClient(client.ActiveConnection()).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: 7, TTL: 7})
		refused("a chosen ID", err)
		require.Empty(c, c.fake.Log())
	})
}

func TestRenewalIsRefusedByNameHoweverLateItIsSent(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{})
		leases := pb.NewLeaseClient(c.client("", r).ActiveConnection())
		late, err := leases.LeaseKeepAlive(c.Context())
		require.NoError(c, err)
		silent, err := leases.LeaseKeepAlive(c.Context())
		require.NoError(c, err)
		time.Sleep(time.Second)

		require.NoError(c, late.Send(&pb.LeaseKeepAliveRequest{ID: 1}))
		_, err = late.Recv()
		require.ErrorContains(c, err, "does not serve LeaseKeepAlive")

		started := time.Now()
		r.Drain(c.Context())
		require.Less(c, time.Since(started), 2*time.Second)
		_, err = silent.Recv()
		require.Equal(c, codes.Unimplemented, status.Code(err))
	})
}

func TestReservedRowsAreOutOfReach(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{})
		client, ctx := c.client("", r), c.Context()
		everything := client.Watch(ctx, "", clientv3.WithPrefix())
		_, err := client.Compact(ctx, c.put(client, "compact_rev_key", "1"))
		require.NoError(c, err)
		c.put(client, "plain", "v")
		require.Equal(c, "plain", string(c.events(everything, 1)[0].Kv.Key))

		for _, key := range []string{table.OriginKey, table.FloorKey, table.LaneKey(0), table.CompactRevKeyPrefix} {
			found, err := client.Get(ctx, key)
			require.NoError(c, err)
			require.Empty(c, found.Kvs)
			_, err = client.Put(ctx, key, "1")
			require.ErrorContains(c, err, "reserves")
			_, err = client.Delete(ctx, key)
			require.ErrorContains(c, err, "reserves")
		}
		deleted, err := client.Delete(ctx, "", clientv3.WithPrefix(), clientv3.WithPrevKV())
		require.NoError(c, err)
		require.Len(c, deleted.PrevKvs, 1)
		for _, key := range []string{table.OriginKey, table.FloorKey, table.CompactRevKeyPrefix} {
			require.NotZero(c, c.fake.LastWritten(key), key)
		}
	})
}

func TestKubernetesCallsTakeFewRoundTrips(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{})
		client, before := c.client("", r), r.spanner.Traffic().Calls
		created, err := client.Txn(c.Context()).If(clientv3.Compare(clientv3.ModRevision("/k"), "=", 0)).Then(clientv3.OpPut("/k", "v")).Commit()
		require.NoError(c, err)
		found, err := client.Get(c.Context(), "/k")
		require.NoError(c, err)
		require.Equal(c, created.Header.Revision, found.Header.Revision)
		for tag, want := range map[string]int64{fakespanner.TagBegin: 1, fakespanner.TagCommit: 1, "get": 1, "list": 0} {
			require.Equal(c, want, r.spanner.Traffic().Calls[tag]-before[tag], tag)
		}
	})
}

func TestConflictTakesAReadOnlyForAClientThatMayUseItsRevision(t *testing.T) {
	simulate(t, func(c *cluster) {
		const resource, key = "/registry/pods/", "/registry/pods/ns/a"
		r := c.start(spannerstore.EtcdConfig{})
		apiserver, other := c.client("", r), c.client("", r)
		stale, stored, current := c.put(other, key, "old"), c.put(other, key, "new"), c.put(other, "/other", "")
		apiserver.Watch(c.Context(), resource, clientv3.WithPrefix(), clientv3.WithProgressNotify())
		time.Sleep(time.Second)
		for client, want := range map[*clientv3.Client]struct{ header, gets int64 }{apiserver: {stored, 0}, other: {current, 1}} {
			before := r.spanner.Traffic().Calls["get"]
			failed, err := client.Txn(c.Context()).If(clientv3.Compare(clientv3.ModRevision(key), "=", stale)).
				Then(clientv3.OpPut(key, "lost")).Else(clientv3.OpGet(key)).Commit()
			require.NoError(c, err)
			require.False(c, failed.Succeeded)
			found := failed.Responses[0].GetResponseRange().Kvs[0]
			require.Equal(c, "new", string(found.Value))
			require.Equal(c, stored, found.ModRevision)
			require.Equal(c, want.header, failed.Header.Revision)
			require.Equal(c, want.gets, r.spanner.Traffic().Calls["get"]-before)
		}
	})
}

func TestNoWriteStarvesOnAKeyThatOthersKeepWriting(t *testing.T) {
	simulate(t, func(c *cluster) {
		a, b := c.start(spannerstore.EtcdConfig{}), c.start(spannerstore.EtcdConfig{})
		client := c.client("", a)
		defer c.repeat(4, func(ctx context.Context, _ int) { _, _ = client.Put(ctx, "/hot/key", "theirs") })()
		exists := []clientv3.Cmp{clientv3.Compare(clientv3.Version("/hot/key"), ">", 0)}
		put := []clientv3.Op{clientv3.OpPut("/hot/key", "mine", clientv3.WithPrevKV())}
		for _, through := range []*clientv3.Client{client, c.client("", b)} {
			for _, op := range []clientv3.Op{
				put[0], clientv3.OpTxn(exists, put, nil), clientv3.OpDelete("/hot/", clientv3.WithPrefix(), clientv3.WithPrevKV()),
				clientv3.OpDelete("/hot/key", clientv3.WithPrevKV()), clientv3.OpTxn([]clientv3.Cmp{clientv3.Compare(clientv3.Value("/hot/key"), "=", "")}, nil, put),
			} {
				time.Sleep(100 * ms)
				ctx, cancel := context.WithTimeout(c.Context(), 5*time.Second)
				_, err := through.Do(ctx, op)
				cancel()
				require.NoError(c, err)
			}
		}
	})
}

func TestOneOfRacingCompactorsWins(t *testing.T) {
	simulate(t, func(c *cluster) {
		a, b := c.client("", c.start(spannerstore.EtcdConfig{})), c.client("", c.start(spannerstore.EtcdConfig{}))
		var compacting sync.WaitGroup
		for version := range int64(3) {
			rev := c.put(a, "/k", "")
			for _, client := range []*clientv3.Client{a, b, a, b} {
				compacting.Go(func() {
					// A second winner would fail here, as it compacts at the same revision.
					next, _, compacted, err := etcd3.Compact(c.Context(), client, version, rev)
					assert.NoError(c, err)
					assert.Equal(c, []int64{version + 1, rev}, []int64{next, compacted})
				})
			}
			compacting.Wait()
			_, err := b.Get(c.Context(), "/k", clientv3.WithRev(rev-1))
			require.ErrorIs(c, err, rpctypes.ErrCompacted)
		}
	})
}

func TestLeaseFromOneReplicaExpiresAKeyOnAnother(t *testing.T) {
	simulate(t, func(c *cluster) {
		a, b := c.client("", c.start(spannerstore.EtcdConfig{})), c.client("", c.start(spannerstore.EtcdConfig{}))
		lease, err := a.Grant(c.Context(), 15)
		require.NoError(c, err)
		w, started := a.Watch(c.Context(), "/k", clientv3.WithFilterPut()), time.Now()
		c.put(b, "/k", "v", clientv3.WithLease(lease.ID))
		c.events(w, 1)
		require.InDelta(c, 16, time.Since(started).Seconds(), 1)

		_, err = b.Put(c.Context(), "/k", "v", clientv3.WithLease(0x694d7a1b2c3d4e5f))
		require.ErrorIs(c, err, rpctypes.ErrLeaseNotFound)
	})
}

func TestLargeRangeComesInPages(t *testing.T) {
	simulate(t, func(c *cluster) {
		const count, size = 1200, 10 << 10
		r := c.start(spannerstore.EtcdConfig{})
		client := c.client("", r)
		c.fill(r, "/", count, size)
		stream, err := client.GetStream(c.Context(), "/", clientv3.WithPrefix(), clientv3.WithLimit(count-1))
		require.NoError(c, err)
		var last *pb.RangeResponse
		seen := 0
		for chunk := range stream {
			require.NoError(c, chunk.Err())
			require.Nil(c, last.GetHeader(), "only the last chunk has a header")
			require.Less(c, len(chunk.Kvs)*size, 5<<20)
			for _, found := range chunk.Kvs {
				require.Equal(c, fmt.Sprintf("/%05d", seen), string(found.Key))
				seen++
			}
			last = chunk.RangeResponse
		}
		require.Equal(c, count-1, seen)
		require.True(c, last.More)
		require.EqualValues(c, count, last.Count)

		whole, err := client.Get(c.Context(), "/", clientv3.WithPrefix())
		require.NoError(c, err)
		require.Len(c, whole.Kvs, count)
		deleted, err := client.Delete(c.Context(), "/", clientv3.WithPrefix())
		require.NoError(c, err)
		require.EqualValues(c, count, deleted.Deleted)
		require.EqualValues(c, c.fake.Log()[2*count-1].Revision, deleted.Header.Revision)
	})
}

func TestUnfinishedImportIsNotServed(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{})
		client := c.client("", r)
		c.command().Claim("/registry/", engine.Importing)
		_, err := client.Get(c.Context(), "/registry/health")
		require.ErrorContains(c, err, "import")
		c.put(client, "/other/k", strings.Repeat("v", 10))
	})
}

func TestStatusOfANewDatabaseHasASizeThatFollowsTheFirstWrites(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{})
		client := c.client("", r)
		size := func() int64 {
			status, err := pb.NewMaintenanceClient(client.ActiveConnection()).Status(c.Context(), &pb.StatusRequest{})
			require.NoError(c, err)
			return status.DbSize
		}
		require.Positive(c, size(), "etcdctl divides by it")
		c.put(client, "/key", "value")
		require.EqualValues(c, len("/keyvalue"), size())
	})
}
