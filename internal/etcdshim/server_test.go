package etcdshim_test

import (
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/etcdshim"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestMain(m *testing.M) { os.Exit(spannertest.Run(m)) }

// serve returns the client that upstream uses, and the store behind it.
func serve(t *testing.T) (*kubernetes.Client, *kv.Store) {
	t.Helper()
	name, err := spannerdb.ParseName(spannertest.NewDatabase(t))
	require.NoError(t, err)
	database, err := spannerdb.Connect(t.Context(), name)
	require.NoError(t, err)
	t.Cleanup(database.Close)
	store := kv.New(database, kv.Options{Database: name.String()})
	t.Cleanup(store.Close)
	require.NoError(t, maintain.PrepareToWrite(t.Context(), store))

	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(etcdshim.Serve(listener, store))
	client, err := kubernetes.New(clientv3.Config{Endpoints: []string{listener.Addr().String()}, Logger: zap.NewNop(), MaxCallSendMsgSize: 4 << 20})
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client, store
}

func put(t *testing.T, client *kubernetes.Client, key, value string, expect int64) int64 {
	t.Helper()
	response, err := client.OptimisticPut(t.Context(), key, []byte(value), expect, kubernetes.PutOptions{})
	require.NoError(t, err)
	require.True(t, response.Succeeded)
	return response.Revision
}

func TestConditionalWrites(t *testing.T) {
	client, store := serve(t)
	ctx := t.Context()
	created := put(t, client, "/k", "one", 0)
	updated := put(t, client, "/k", "two", created)
	require.Greater(t, updated, created)

	for _, stale := range []int64{0, created} {
		conflict, err := client.OptimisticPut(ctx, "/k", []byte("three"), stale, kubernetes.PutOptions{GetOnFailure: true})
		require.NoError(t, err)
		require.False(t, conflict.Succeeded)
		require.Equal(t, "two", string(conflict.KV.Value))
		require.Equal(t, updated, conflict.KV.ModRevision)
	}

	for _, step := range []struct {
		name              string
		expect            int64
		succeeds, remains bool
	}{
		{"at a stale revision", created, false, true},
		{"at the current revision", updated, true, false},
		{"a second time", updated, false, false},
		{"expecting it to be missing", 0, true, false},
	} {
		deleted, err := client.OptimisticDelete(ctx, "/k", step.expect, kubernetes.DeleteOptions{GetOnFailure: true})
		require.NoError(t, err, step.name)
		require.Equal(t, step.succeeds, deleted.Succeeded, step.name)
		require.Equal(t, step.remains, deleted.KV != nil, step.name)
		row, err := store.Get(ctx, "/k")
		require.NoError(t, err)
		require.Equal(t, step.remains, row != nil, step.name)
	}
}

func TestPagesShowOneRevision(t *testing.T) {
	client, store := serve(t)
	ctx := t.Context()
	put(t, client, "/dir/a", "a", 0)
	put(t, client, "/dir/b", "b", 0)
	revisionOfC := put(t, client, "/dir/c", "c", 0)
	last := put(t, client, "/other", "x", 0)

	first, err := client.List(ctx, "/dir/", kubernetes.ListOptions{Limit: 2})
	require.NoError(t, err)
	require.Len(t, first.Kvs, 2)
	require.EqualValues(t, 3, first.Count)
	require.Equal(t, last, first.Revision)

	newest := put(t, client, "/dir/c", "changed", revisionOfC)
	rest := kubernetes.ListOptions{Revision: first.Revision, Continue: "/dir/b\x00"}
	second, err := client.List(ctx, "/dir/", rest)
	require.NoError(t, err)
	require.Len(t, second.Kvs, 1)
	require.Equal(t, "c", string(second.Kvs[0].Value))

	count, err := client.Count(ctx, "/dir/", kubernetes.CountOptions{})
	require.NoError(t, err)
	require.EqualValues(t, 3, count)

	_, err = client.List(ctx, "/dir/", kubernetes.ListOptions{Revision: newest + 1})
	require.ErrorIs(t, err, rpctypes.ErrFutureRev)
	require.NoError(t, maintain.Compact(ctx, store, revision.Revision(newest)))
	_, err = client.List(ctx, "/dir/", rest)
	require.ErrorIs(t, err, rpctypes.ErrCompacted)
}

func TestLeaseBecomesTTL(t *testing.T) {
	client, store := serve(t)
	lease, err := client.Grant(t.Context(), 15)
	require.NoError(t, err)
	_, err = client.OptimisticPut(t.Context(), "/leased", []byte("v"), 0, kubernetes.PutOptions{LeaseID: lease.ID})
	require.NoError(t, err)

	row, err := store.Get(t.Context(), "/leased")
	require.NoError(t, err)
	require.Equal(t, 15*time.Second, row.TTL)
}

func TestOversizedWriteGetsEtcdsError(t *testing.T) {
	client, _ := serve(t)
	_, err := client.OptimisticPut(t.Context(), "/big", make([]byte, table.MaxValueBytes+1), 0, kubernetes.PutOptions{})
	require.ErrorIs(t, err, rpctypes.ErrRequestTooLarge)
	_, err = client.OptimisticPut(t.Context(), "/"+strings.Repeat("k", table.MaxKeyBytes), nil, 0, kubernetes.PutOptions{})
	require.ErrorIs(t, err, rpctypes.ErrRequestTooLarge)
}

func TestEverythingElseIsRefused(t *testing.T) {
	client, _ := serve(t)
	ctx := t.Context()
	absent := func(key string) clientv3.Cmp { return clientv3.Compare(clientv3.ModRevision(key), "=", 0) }
	ifThen := func(condition clientv3.Cmp, ops ...clientv3.Op) clientv3.Op {
		return clientv3.OpTxn([]clientv3.Cmp{condition}, ops, nil)
	}
	for name, op := range map[string]clientv3.Op{
		"an unconditional put":    clientv3.OpPut("/k", "v"),
		"a put of another key":    ifThen(absent("/k"), clientv3.OpPut("/other", "v")),
		"two puts":                ifThen(absent("/k"), clientv3.OpPut("/k", "v"), clientv3.OpPut("/other", "v")),
		"a delete of a range":     ifThen(absent("/k"), clientv3.OpDelete("/k", clientv3.WithPrefix())),
		"a comparison of version": ifThen(clientv3.Compare(clientv3.Version("/k"), "=", 0), clientv3.OpPut("/k", "v")),
		"a write of a system row": ifThen(absent(table.FloorKey), clientv3.OpPut(table.FloorKey, "1")),
		"a read of a system row":  clientv3.OpGet(table.OriginKey),
		"a descending read":       clientv3.OpGet("/", clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByKey, clientv3.SortDescend)),
		"a filtered read":         clientv3.OpGet("/", clientv3.WithPrefix(), clientv3.WithMinModRev(1)),
	} {
		_, err := client.Do(ctx, op)
		require.Equal(t, codes.Unimplemented, status.Code(err), name)
	}
	count, err := client.Count(ctx, "/", kubernetes.CountOptions{})
	require.NoError(t, err)
	require.Zero(t, count)
}
