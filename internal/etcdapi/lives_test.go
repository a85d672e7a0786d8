package etcdapi_test

import (
	"context"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
	"github.com/spannerstore/spannerstore/internal/usage"
)

func (c *cluster) drop(prefix string) {
	command := c.command()
	plan, err := transfer.PlanDrop(c.Context(), command.Inspect(prefix))
	require.NoError(c, err)
	require.NoError(c, transfer.Drop(c.Context(), command.Engine, plan, 0, progress.Silent{}))
}

func (c *cluster) open(prefix string) {
	_, err := c.command().Inspect(prefix).Open(c.Context())
	require.NoError(c, err)
}

// halfImport returns an import that has written one key, and that key's revision.
func (c *cluster) halfImport(prefix, key string) (*engine.Work, int64) {
	work := c.command().Claim(prefix, engine.Importing)
	written, err := work.Write(c.Context(), table.Write{Key: key, Value: []byte("old secret")})
	require.NoError(c, err)
	return work, int64(written.Revision)
}

func TestNextOwnerOfANameSeesNothingOfTheLast(t *testing.T) {
	const secret = "/blue/registry/secrets/a"
	for name, live := range map[string]func(*cluster, *clientv3.Client) int64{
		"dropped": func(c *cluster, client *clientv3.Client) int64 {
			c.put(client, "compact_rev_key", "old secret")
			defer c.open("/blue/")
			defer c.drop("/blue/")
			return c.put(client, secret, "old secret")
		},
		"aborted": func(c *cluster, _ *clientv3.Client) int64 {
			work, written := c.halfImport("/blue/", secret)
			_, err := work.Write(c.Context(), table.Write{Key: secret, Expect: table.AnyRevision, Delete: true})
			require.NoError(c, err)
			require.NoError(c, work.Abort(c.Context()))
			return written
		},
	} {
		// With one byte of history in memory, a watch is served by replay.
		for _, historyBytes := range []int64{0, 1} {
			t.Run(fmt.Sprint(name, historyBytes), func(t *testing.T) {
				simulate(t, func(c *cluster) {
					c.historyBytes = historyBytes
					blue := c.client("blue", c.start(spannerstore.EtcdConfig{Tenants: true}))
					past := live(c, blue)
					for _, own := range []string{"", "/blue/registry/new"} {
						if own != "" {
							c.put(blue, own, "")
						}
						var earliest int64
						for _, rev := range []int64{1, past} {
							for _, key := range []string{secret, "compact_rev_key"} {
								_, err := blue.Get(c.Context(), key, clientv3.WithRev(rev))
								require.ErrorIs(c, err, rpctypes.ErrCompacted)
							}
							refused := c.next(blue.Watch(c.Context(), "/blue/", clientv3.WithPrefix(), clientv3.WithRev(rev), clientv3.WithPrevKV()))
							require.ErrorIs(c, refused.Err(), rpctypes.ErrCompacted)
							earliest = refused.CompactRevision
						}
						if own != "" {
							first := c.events(blue.Watch(c.Context(), "/blue/", clientv3.WithPrefix(), clientv3.WithRev(earliest)), 1)
							require.Equal(c, own, string(first[0].Kv.Key))
						}
						left, err := blue.Get(c.Context(), "compact_rev_key")
						require.NoError(c, err)
						require.Empty(c, left.Kvs)
					}
				})
			})
		}
	}
}

func TestWatchOfTheLastOwnerDoesNotCrossIntoTheNextLife(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{Tenants: true})
		blue, green := c.client("blue", r), c.client("green", r)
		ending := blue.Watch(c.Context(), "/blue/", clientv3.WithPrefix(), clientv3.WithRev(c.put(blue, "/blue/a", "")+1))
		lasting := green.Watch(c.Context(), "/green/", clientv3.WithPrefix(), clientv3.WithRev(c.put(green, "/green/a", "")+1))
		c.drop("/blue/")
		c.open("/blue/")
		c.put(blue, "/blue/next", "")
		ended := c.next(ending)
		require.ErrorIs(c, ended.Err(), rpctypes.ErrCompacted)
		require.Empty(c, ended.Events)
		c.put(green, "/green/b", "")
		c.events(lasting, 1)
	})
}

func TestWatchFromTheFutureEndsWithItsLife(t *testing.T) {
	for _, historyBytes := range []int64{0, 1} {
		simulate(t, func(c *cluster) {
			c.historyBytes = historyBytes
			r := c.start(withTenants)
			blue, green := c.client("blue", r), c.client("green", r)
			c.put(green, "/green/a", "")
			ahead := c.put(blue, "/blue/a", "") + int64(5*time.Second)
			ending := blue.Watch(c.Context(), "/blue/", clientv3.WithPrefix(), clientv3.WithRev(ahead))
			lasting := green.Watch(c.Context(), "/green/", clientv3.WithPrefix(), clientv3.WithRev(ahead))
			c.put(green, "/green/too early", "")
			c.setBlue(engine.Suspended, usage.Quota{})
			c.drop("/blue/")
			c.addTenant("blue", engine.Settings{})
			time.Sleep(6 * time.Second)

			c.put(blue, "/blue/secret", "the next owner's")
			ended := c.next(ending)
			require.Empty(c, ended.Events)
			require.ErrorIs(c, ended.Err(), rpctypes.ErrCompacted)
			c.put(green, "/green/b", "")
			require.Equal(c, "/green/b", string(c.events(lasting, 1)[0].Kv.Key))
		})
	}
}

func TestSnapshotContainsNothingOfTheNextLife(t *testing.T) {
	simulate(t, func(c *cluster) {
		slowExport := func(_ context.Context, _, path string) error {
			c.drop("/blue/")
			c.addTenant("blue", engine.Settings{})
			return os.WriteFile(path, []byte("the next owner's"), 0o600)
		}
		blue := c.client("blue", c.start(spannerstore.EtcdConfig{Tenants: true, Export: slowExport}))
		c.put(blue, "/blue/a", "")
		stream, err := pb.NewMaintenanceClient(blue.ActiveConnection()).Snapshot(c.Context(), &pb.SnapshotRequest{})
		require.NoError(c, err)
		_, err = stream.Recv()
		require.ErrorContains(c, err, "set up anew")
	})
}

func TestNoRangeReachesIntoAnUnfinishedImport(t *testing.T) {
	simulate(t, func(c *cluster) {
		client := c.client("", c.start(spannerstore.EtcdConfig{}))
		c.put(client, "/a/key", "")
		c.halfImport("/m/", "/m/key")
		written := c.fake.Log()
		for _, op := range []clientv3.Op{
			clientv3.OpDelete("", clientv3.WithPrefix()), clientv3.OpDelete("/", clientv3.WithFromKey()), clientv3.OpDelete("/m/key"),
			clientv3.OpGet("", clientv3.WithPrefix()), clientv3.OpGet("/a", clientv3.WithRange("/z"), clientv3.WithCountOnly()),
			clientv3.OpPut("/m/new", ""),
			clientv3.OpTxn([]clientv3.Cmp{clientv3.Compare(clientv3.ModRevision("/m/key"), "=", 0)}, []clientv3.Op{clientv3.OpPut("/m/key", "")}, []clientv3.Op{clientv3.OpGet("/m/key")}),
		} {
			_, err := client.Do(c.Context(), op)
			require.ErrorContains(c, err, "an import into /m/ is unfinished")
		}
		require.Equal(c, written, c.fake.Log())
		refused := c.next(client.Watch(c.Context(), "", clientv3.WithPrefix(), clientv3.WithRev(1)))
		require.Error(c, refused.Err())
		require.Empty(c, refused.Events)
	})
}
