package etcdapi_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

func (c *cluster) addTenant(name string, settings engine.Settings) {
	c.Helper()
	_, err := c.command().Inspect(table.TenantPrefix(name)).AddTenant(c.Context(), settings)
	require.NoError(c, err)
}

func (c *cluster) setBlue(access engine.Access, quota usage.Quota) {
	c.Helper()
	_, err := c.command().Inspect("/blue/").SetTenant(c.Context(), access, quota)
	require.NoError(c, err)
}

func TestOwnKeysBeginAndEndOnAnOpenConnection(t *testing.T) {
	simulate(t, func(c *cluster) {
		r, ctx := c.start(withTenants), c.Context()
		blue, green := c.client("blue", r), c.client("green", r)
		_, err := blue.Get(ctx, "/registry/a")
		requireOutside(c, "blue", err, "before it has own keys")
		confined := blue.Watch(ctx, "/blue/", clientv3.WithPrefix())

		for name, client := range map[string]*clientv3.Client{"blue": blue, "green": green} {
			c.addTenant(name, engine.Settings{OwnKeys: true})
			c.put(client, "/blue/a", name)
			c.put(client, "/registry/a", name)
		}
		ended := c.next(confined)
		require.ErrorIs(c, ended.Err(), rpctypes.ErrCompacted)
		all, err := blue.Get(ctx, "", clientv3.WithPrefix())
		require.NoError(c, err)
		require.Len(c, all.Kvs, 2)
		for i, key := range []string{"/blue/a", "/registry/a"} {
			require.Equal(c, key+"=blue", fmt.Sprintf("%s=%s", all.Kvs[i].Key, all.Kvs[i].Value))
			require.NotZero(c, c.fake.LastWritten("/blue/"+key))
		}

		c.drop("/blue/")
		c.addTenant("blue", engine.Settings{})
		_, err = blue.Put(ctx, "/registry/a", "")
		requireOutside(c, "blue", err, "in its next life")
	})
}

func TestNoWriteIsAppliedOnceATenantIsRestricted(t *testing.T) {
	for _, access := range []engine.Access{engine.ReadOnly, engine.Suspended} {
		simulate(t, func(c *cluster) {
			replicas, ctx := []*replica{c.start(withTenants), c.start(withTenants)}, c.Context()
			clients := []*clientv3.Client{c.client("blue", replicas[0]), c.client("blue", replicas[1])}
			c.put(clients[0], "/blue/first", "")
			w := clients[0].Watch(ctx, "/blue/first")
			stop := c.repeat(20, func(ctx context.Context, id int) { _, _ = clients[id%2].Put(ctx, fmt.Sprint("/blue/", id), "") })
			time.Sleep(200 * ms)
			// This replica hears nothing of the change, and goes on in the middle of its writes.
			replicas[1].spanner.Freeze(time.Second)
			c.setBlue(access, usage.Quota{})
			written := len(c.fake.Log())
			time.Sleep(3 * time.Second)
			stop()
			require.Len(c, c.fake.Log(), written)

			_, err := clients[1].Delete(ctx, "/blue/", clientv3.WithPrefix())
			require.ErrorContains(c, err, "the tenant blue is "+string(access))
			_, err = clients[1].Get(ctx, "/blue/first")
			require.Equal(c, access == engine.ReadOnly, err == nil, err)
			if access == engine.Suspended {
				require.True(c, c.next(w).Canceled)
				refused := c.next(clients[0].Watch(ctx, "/blue/first"))
				require.ErrorContains(c, refused.Err(), "suspended")
			}
			c.put(c.client("green", replicas[0]), "/green/a", "")
			c.setBlue(engine.Full, usage.Quota{})
			c.put(clients[1], "/blue/again", "")
		})
	}
}

func TestSuspendedTenantStaysLockedAfterItsDrop(t *testing.T) {
	simulate(t, func(c *cluster) {
		blue := c.client("blue", c.start(withTenants))
		c.put(blue, "/blue/a", "")
		c.setBlue(engine.Suspended, usage.Quota{})
		c.drop("/blue/")
		_, err := blue.Put(c.Context(), "/blue/a", "")
		require.ErrorContains(c, err, "suspended")
		require.Equal(c, engine.Dropped, c.command().Inspect("/blue/").Record().State)
	})
}

// fillUp puts values of 10 KiB under a prefix until one is refused, and returns how many were not.
func (c *cluster) fillUp(prefix string, clients ...*clientv3.Client) (count int) {
	for ; ; count++ {
		_, err := clients[count%len(clients)].Put(c.Context(), fmt.Sprint(prefix, count), strings.Repeat("v", 10<<10))
		if err != nil {
			require.ErrorIs(c, err, rpctypes.ErrNoSpace)
			return count
		}
	}
}

func TestTenantPastItsQuotaCanStillLive(t *testing.T) {
	simulate(t, func(c *cluster) {
		config, ctx := spannerstore.EtcdConfig{Tenants: true, DefaultQuotaBytes: 400 << 10}, c.Context()
		c.addTenant("blue", engine.Settings{OwnKeys: true})
		one, two := c.client("blue", c.start(config)), c.client("blue", c.start(config))
		c.put(one, "/registry/minions/a", "status")
		// A replica hears of the other's last few writes late.
		require.InDelta(c, 10, c.fillUp("/registry/events/ns/", one, two), 2)
		require.InDelta(c, 40, c.fillUp("/registry/secrets/ns/", one, two), 2)
		time.Sleep(2 * time.Second)

		// A replica that starts now counts for itself.
		three := c.client("blue", c.start(config))
		time.Sleep(2 * time.Second)
		for _, client := range []*clientv3.Client{one, two, three} {
			require.Zero(c, c.fillUp("/registry/configmaps/ns/", client))
			_, err := client.Put(ctx, "/registry/minions/a", strings.Repeat("v", 20<<10))
			require.ErrorIs(c, err, rpctypes.ErrNoSpace)
			c.put(client, "/registry/minions/a", "a longer status")
			c.put(client, "/registry/leases/kube-system/new", "leader")
			c.put(client, "/registry/masterleases/10.0.0.1", "new apiserver")
		}

		var err error
		size := 0
		for ; err == nil; size += 2 << 10 {
			_, err = one.Put(ctx, "/registry/minions/a", strings.Repeat("v", size))
		}
		require.Less(c, size, 50<<10, "small steps have no end")

		_, err = two.Delete(ctx, "/registry/secrets/", clientv3.WithPrefix())
		require.NoError(c, err)
		time.Sleep(2 * time.Second)
		require.Greater(c, c.fillUp("/registry/configmaps/ns/", three), 30)
		c.setBlue(engine.Full, usage.Quota{Bytes: usage.Unlimited})
		c.put(one, "/registry/configmaps/ns/large", strings.Repeat("v", 1<<20))
	})
}

func TestWriteQuotaAppliesAcrossReplicasAndSparesLeases(t *testing.T) {
	simulate(t, func(c *cluster) {
		const rate, seconds = 100, 10
		c.addTenant("blue", engine.Settings{Quota: usage.Quota{WritesPerSecond: rate}})
		clients := []*clientv3.Client{c.client("blue", c.start(withTenants)), c.client("blue", c.start(withTenants)), c.client("blue", c.start(withTenants))}
		var applied [2]atomic.Int64
		defer c.repeat(24, func(ctx context.Context, id int) {
			switch _, err := clients[id%3].Put(ctx, fmt.Sprintf("/blue/%s/ns/%d", []string{"pods", "events"}[id%2], id), ""); {
			case err == nil:
				applied[id%2].Add(1)
			case errors.Is(err, rpctypes.ErrTooManyRequests):
				time.Sleep(20 * ms)
			default:
				assert.Error(c, ctx.Err(), err)
			}
		})()
		time.Sleep(2 * time.Second)
		pods, events := applied[0].Load(), applied[1].Load()
		for range seconds {
			renewed := time.After(time.Second)
			c.put(clients[0], "/blue/leases/kube-system/leader", "")
			<-renewed
		}
		require.InEpsilon(c, rate*seconds, applied[0].Load()-pods, 0.05)
		require.InEpsilon(c, rate*seconds/4, applied[1].Load()-events, 0.1)
	})
}

func TestUsageIsReportedWithoutAScan(t *testing.T) {
	simulate(t, func(c *cluster) {
		writer := c.client("counted", c.start(withTenants))
		stop := c.repeat(8, func(ctx context.Context, id int) {
			key := fmt.Sprintf("/counted/%s/ns/%d", []string{"pods", "example.com/widgets"}[id%2], time.Now().UnixMicro()%50)
			if id < 2 {
				_, _ = writer.Delete(ctx, key)
			} else {
				_, _ = writer.Put(ctx, key, strings.Repeat("v", id*100))
			}
		})
		time.Sleep(time.Second)
		// Its count races the writes.
		late := c.start(withTenants)
		time.Sleep(time.Second)
		stop()
		time.Sleep(time.Minute)

		sizes, want := map[string]int64{}, usage.Amount{}
		for _, change := range c.fake.Log() {
			if delete(sizes, change.Key); change.Kind != table.Deleted {
				sizes[change.Key] = int64(len(change.Key) + len(change.Value))
			}
		}
		for _, size := range sizes {
			want = usage.Amount{Objects: want.Objects + 1, Bytes: want.Bytes + size}
		}
		status, err := c.client("counted", late).Status(c.Context(), late.address)
		require.NoError(c, err)
		require.Equal(c, want.Bytes, status.DbSize)
		require.EqualValues(c, 1, late.spanner.Traffic().Calls["sizes"])

		tenants, err := c.command().Engine.Tenants(c.Context())
		require.NoError(c, err)
		reported := tenants[0].Usage
		require.Equal(c, want, reported.Amount)
		require.ElementsMatch(c, []string{"pods", "example.com/widgets"}, []string{reported.Largest[0].Name, reported.Largest[1].Name})
		require.EqualValues(c, want.Bytes, c.metric("tenant_bytes", map[string]string{"tenant": "counted"}))
		require.EqualValues(c, 1, c.metric("tenant_state", map[string]string{"tenant": "counted", "state": "serving"}))

		stored := c.fake.LastWritten(table.UsagePrefix + "counted")
		time.Sleep(time.Minute)
		require.Equal(c, stored, c.fake.LastWritten(table.UsagePrefix+"counted"), "an idle tenant's usage is written again")
	})
}
