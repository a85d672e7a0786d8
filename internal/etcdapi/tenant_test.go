package etcdapi_test

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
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
	"k8s.io/component-base/metrics/legacyregistry"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

var withTenants = spannerstore.EtcdConfig{Tenants: true}

func requireOutside(c *cluster, tenant string, err error, what string) {
	c.Helper()
	require.Equal(c, codes.PermissionDenied, status.Code(err), what)
	require.ErrorContains(c, err, "etcdserver: permission denied: the tenant "+tenant+" reaches only the keys under /"+tenant+"/", what)
}

func TestTenantReachesOnlyItsPrefix(t *testing.T) {
	simulate(t, func(c *cluster) {
		config := withTenants
		config.Export = func(_ context.Context, prefix, path string) error { return os.WriteFile(path, []byte(prefix), 0o600) }
		r, ctx := c.start(config), c.Context()
		a := c.client("a", r)
		for _, neighbour := range []string{"a.", "a0", "ab", "A"} {
			c.put(c.client(neighbour, r), "/"+neighbour+"/secret", "theirs")
		}
		past := c.put(a, "/a/own", "mine")

		bounds := []string{"\x00", table.TenantFloorPrefix + "ab", "/", "/a", "/a.", "/a/", "/a/../ab/secret", "/a/\xff", "/a0", "/a0\x00", "/ab/secret", "compact_rev_key", "\xff"}
		for _, key := range bounds {
			for _, end := range append(bounds, "") {
				name, within := fmt.Sprintf("%q to %q", key, end), clientv3.WithRange(end)
				allowed := strings.HasPrefix(key, "/a/") && end != "\x00" && end <= "/a0" || key == "compact_rev_key" && end == ""
				if allowed {
					found, err := a.Get(ctx, key, within, clientv3.WithRev(past))
					require.NoError(c, err, name)
					require.LessOrEqual(c, found.Count, int64(1), name)
					require.NotContains(c, fmt.Sprint(found.Kvs), "secret", name)
					continue
				}
				for _, op := range []clientv3.Op{
					clientv3.OpGet(key, within), clientv3.OpGet(key, within, clientv3.WithCountOnly()),
					clientv3.OpGet(key, within, clientv3.WithRev(past)), clientv3.OpDelete(key, within),
				} {
					_, err := a.Do(ctx, op)
					requireOutside(c, "a", err, name)
				}
				stream, err := a.GetStream(ctx, key, within)
				require.NoError(c, err)
				chunk := <-stream
				requireOutside(c, "a", chunk.Err(), name)
				refused := c.next(a.Watch(ctx, key, within, clientv3.WithRev(1)))
				require.ErrorContains(c, refused.Err(), "permission denied", name)
			}
		}
		_, err := a.Put(ctx, "/ab/secret", "")
		requireOutside(c, "a", err, "a write")
		_, err = a.Txn(ctx).If(clientv3.Compare(clientv3.Value("/ab/secret"), "=", "theirs")).Commit()
		requireOutside(c, "a", err, "a write")
		_, err = a.Get(ctx, "health")
		require.ErrorIs(c, err, rpctypes.ErrPermissionDenied, "etcdctl takes no other error for health")
		require.Equal(c, "/a/own", string(c.events(a.Watch(ctx, "/a/", clientv3.WithPrefix(), clientv3.WithRev(1)), 1)[0].Kv.Key))

		snapshot, err := a.SnapshotWithVersion(ctx)
		require.NoError(c, err)
		exported, err := io.ReadAll(snapshot.Snapshot)
		require.NoError(c, err)
		require.Equal(c, "/a/", string(exported))
	})
}

func TestTenantCannotCountAnothersKeys(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(withTenants)
		blue, green := c.client("blue", r), c.client("green", r)
		for i := range 5 {
			c.put(blue, fmt.Sprint("/blue/pods/", i), "")
			c.put(c.client("cyan", r), fmt.Sprint("/cyan/pods/", i), "")
		}
		page, err := blue.Get(c.Context(), "/blue/pods/", clientv3.WithPrefix(), clientv3.WithLimit(1))
		require.NoError(c, err)
		require.EqualValues(c, 5, page.Count)
		counted, err := green.Get(c.Context(), "/green/", clientv3.WithRange("/blue/pods0"), clientv3.WithCountOnly())
		require.NoError(c, err)
		require.Zero(c, counted.Count)
	})
}

func TestNameThatIsNoTenantsIsRefused(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(withTenants)
		for _, name := range []string{"", "a/b", "..", "a\n", strings.Repeat("a", 65)} {
			_, err := c.client(name, r).Get(c.Context(), "/"+name+"/k")
			require.ErrorIs(c, err, rpctypes.ErrPermissionDenied, name)
		}
	})
}

func TestTenantsCompactApart(t *testing.T) {
	simulate(t, func(c *cluster) {
		one, two, ctx := c.start(withTenants), c.start(withTenants), c.Context()
		a, elsewhere, b := c.client("a", one), c.client("a", two), c.client("b", one)
		early := c.put(b, "/b/k", "old")
		late := c.put(a, "/a/k", "")
		own, others := elsewhere.Watch(ctx, "compact_rev_key"), b.Watch(ctx, "compact_rev_key")
		_, _, _, err := etcd3.Compact(ctx, a, 0, late)
		require.NoError(c, err)
		require.Equal(c, fmt.Sprint(late), string(c.events(own, 1)[0].Kv.Value))

		_, err = elsewhere.Get(ctx, "/a/k", clientv3.WithRev(early))
		require.ErrorIs(c, err, rpctypes.ErrCompacted)
		require.Equal(c, late, c.next(elsewhere.Watch(ctx, "/a/k", clientv3.WithRev(early))).CompactRevision)
		_, err = elsewhere.Compact(ctx, early)
		require.ErrorIs(c, err, rpctypes.ErrCompacted)

		_, err = b.Get(ctx, "/b/k", clientv3.WithRev(early))
		require.NoError(c, err)
		c.events(b.Watch(ctx, "/b/k", clientv3.WithRev(early)), 1)
		_, _, _, err = etcd3.Compact(ctx, b, 0, early)
		require.NoError(c, err)
		first := c.events(others, 1)[0]
		require.True(c, first.IsCreate())
		require.Equal(c, fmt.Sprint(early), string(first.Kv.Value))
	})
}

func TestOnlyTheOperatorSeesMetricsAndCauses(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(withTenants)
		// Metrics outlive a test that is run again.
		name := fmt.Sprint("metered", rand.Uint64())
		client := c.client(name, r)
		c.put(client, "/"+name+"/k", strings.Repeat("v", 5000))
		_, err := client.Get(c.Context(), "/"+name+"/k")
		require.NoError(c, err)
		page := httptest.NewRecorder()
		r.OperatorHandler().ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
		for _, line := range []string{`requests_total\{code="OK",.*method="Put",tenant="%s"\} 1`, `received_bytes_total.*"%s"\} 5\d{3}`, `sent_bytes_total.*"%s"\} 5\d{3}`} {
			require.Regexp(c, "(?m)^spannerstore_endpoint_"+fmt.Sprintf(line, name)+"$", page.Body.String())
		}
		code, _ := c.fetch(r, "/metrics")
		require.Equal(c, http.StatusNotFound, code)

		c.fake.SetFaults(fakespanner.Faults{FailRead: 1})
		_, err = client.Get(c.Context(), "/"+name+"/k")
		code, body := c.fetch(r, "/health")
		require.Equal(c, http.StatusServiceUnavailable, code)
		require.Error(c, err)
		require.NotContains(c, err.Error()+body, fakespanner.ErrInjected.Error())
	})
}

func TestIdleTenantsCostSpannerNothing(t *testing.T) {
	callsWith := func(tenants int) (calls int64) {
		simulate(t, func(c *cluster) {
			r := c.start(withTenants)
			var connecting sync.WaitGroup
			for i := range tenants {
				client := c.client(fmt.Sprint("t", i), r)
				connecting.Go(func() {
					for resource := range 60 {
						client.Watch(c.Context(), fmt.Sprintf("/t%d/r%d/", i, resource), clientv3.WithPrefix(), clientv3.WithProgressNotify())
					}
				})
			}
			connecting.Wait()
			before := r.spanner.Traffic().Calls
			time.Sleep(20 * time.Second)
			for tag, count := range r.spanner.Traffic().Calls {
				calls += count - before[tag]
			}
		})
		return calls
	}
	one, many := callsWith(1), callsWith(20)
	// The timers of the backend's own work have jitter.
	require.InEpsilon(t, one, many, 0.05)
}

// p99s measures a quiet tenant: its writes, the events of those, its reads, and watches that resume from Spanner.
func (c *cluster) p99s(client *clientv3.Client, past []int64) map[string]time.Duration {
	took := map[string][]time.Duration{}
	live := client.Watch(c.Context(), "/quiet/live")
	for i := range 40 {
		time.Sleep(time.Duration(i%7) * ms)
		started := time.Now()
		c.put(client, "/quiet/live", "")
		took["write"] = append(took["write"], time.Since(started))
		c.events(live, 1)
		took["event"] = append(took["event"], time.Since(started))
		started = time.Now()
		_, err := client.Get(c.Context(), "/quiet/live")
		require.NoError(c, err)
		took["read"] = append(took["read"], time.Since(started))
	}
	for _, start := range past {
		ctx, cancel := context.WithCancel(c.Context())
		started := time.Now()
		require.NotEmpty(c, c.next(client.Watch(ctx, "/quiet/past", clientv3.WithRev(start))).Events)
		took["resume"] = append(took["resume"], time.Since(started))
		cancel()
	}
	p99s := map[string]time.Duration{}
	for what, all := range took {
		slices.Sort(all)
		p99s[what] = all[(len(all)*99+99)/100-1]
	}
	return p99s
}

func TestFloodAtMostDoublesAnotherTenantsP99(t *testing.T) {
	type flood struct {
		clients int
		// historyBytes, if it is small, leaves little room for windows too.
		historyBytes int64
		commits      bool
		send         func(ctx context.Context, client *clientv3.Client, id int, past []int64)
	}
	writes := func(size, keys int) func(context.Context, *clientv3.Client, int, []int64) {
		value := strings.Repeat("v", size)
		return func(ctx context.Context, client *clientv3.Client, id int, _ []int64) {
			_, err := client.Put(ctx, fmt.Sprint("/loud/", id%keys), value)
			assert.True(t, err == nil || ctx.Err() != nil, err)
		}
	}
	measure := func(f flood) (p99s map[string]time.Duration) {
		simulate(t, func(c *cluster) {
			// The history is from another replica, so the measured one has it only in Spanner.
			// That one has no tenants, and so makes no commits of its own later.
			c.historyBytes = f.historyBytes
			old, past := c.client("", c.start(spannerstore.EtcdConfig{})), []int64{}
			for i := range 4 {
				c.put(old, fmt.Sprint("/loud/stored/", i), strings.Repeat("v", 1_000_000))
			}
			for range 300 {
				past = append(past, c.put(old, "/quiet/past", strings.Repeat("v", 1000)))
			}
			r := c.start(withTenants)
			c.smallWindows = true
			loud := c.client("loud", r)
			// A tenant's first write brings two more, of its record and of its usage. The next report is ten seconds off.
			c.put(loud, "/loud/first", "")
			c.put(c.client("quiet", r), "/quiet/first", "")
			time.Sleep(3 * time.Second)
			defer c.repeat(f.clients, func(ctx context.Context, id int) { f.send(ctx, loud, id, past) })()
			time.Sleep(100 * ms)
			p99s = c.p99s(c.client("quiet", r), []int64{past[150], past[40], past[260], past[100], past[200]})
		})
		return p99s
	}
	quiet := map[int64]map[string]time.Duration{}
	for name, f := range map[string]flood{
		"small writes": {300, 0, true, writes(100, 300)},
		// The history has room for this flood. Otherwise a resuming watch reads it from Spanner, in a time that follows its bytes.
		"large writes": {6, 4 << 30, true, writes(70<<10, 6)},
		// Each client writes once, and then they wait their turns in the replica.
		"writes of 1.9 MiB": {30, 4 << 30, true, func(ctx context.Context, client *clientv3.Client, id int, past []int64) {
			writes(1900<<10, 30)(ctx, client, id, past)
			<-ctx.Done()
		}},
		"ranges that are not read": {200, 0, false, func(ctx context.Context, client *clientv3.Client, _ int, _ []int64) {
			assert.NoError(t, askWithoutReading(ctx, client, &pb.RangeRequest{Key: []byte("/loud/stored/"), RangeEnd: []byte("/loud/stored0")}))
			<-ctx.Done()
		}},
		"writes to one key": {100, 0, true, writes(100, 1)},
		"resuming watches": {100, 256 << 10, false, func(ctx context.Context, client *clientv3.Client, id int, past []int64) {
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			<-client.Watch(ctx, "/loud/", clientv3.WithPrefix(), clientv3.WithRev(past[3*id]))
		}},
	} {
		if quiet[f.historyBytes] == nil {
			quiet[f.historyBytes] = measure(flood{historyBytes: f.historyBytes})
		}
		alone, flooded := quiet[f.historyBytes], measure(f)
		t.Logf("%s: %v, and alone %v", name, flooded, alone)
		for what := range alone {
			most := 2 * alone[what]
			// Whatever needs the current revision waits for the commits in flight, whoever made them.
			switch {
			case f.commits && what == "read":
				most = alone[what] + alone["write"]
			case f.commits && what == "resume":
				// It shares a read of the heads, and so may wait for two.
				most = alone[what] + 2*alone["write"]
			}
			assert.LessOrEqual(t, flooded[what], most, "%s during a flood of %s", what, name)
		}
	}
}

func TestTenantIsFreedWithItsLastConnection(t *testing.T) {
	simulate(t, func(c *cluster) {
		hasSeries := func() bool {
			for _, family := range succeeds(legacyregistry.DefaultGatherer.Gather())(c) {
				for _, series := range family.GetMetric() {
					if strings.HasPrefix(family.GetName(), "spannerstore_endpoint_") && strings.Contains(series.String(), `"leaving"`) {
						return true
					}
				}
			}
			return false
		}
		refusals := func() float64 { return c.metric("endpoint_refusals_total", map[string]string{"reason": "permission"}) }
		r, refusedBefore := c.start(spannerstore.EtcdConfig{Tenants: true, MaxWatches: 1}), refusals()
		for round := 1; round <= 2; round++ {
			first, last := c.client("leaving", r), c.client("leaving", r)
			w := last.Watch(c.Context(), "/leaving/k", clientv3.WithRev(c.put(last, "/leaving/k", "")))
			c.events(w, 1)
			require.Error(c, fails(first.Get(c.Context(), "/other/k")))
			require.NoError(c, first.Close())
			time.Sleep(time.Second)
			require.Positive(c, c.charged("leaving"))
			again := c.client("leaving", r)
			require.True(c, c.next(again.Watch(c.Context(), "/leaving/k")).Canceled, "the tenant's limit was forgotten")

			require.NoError(c, again.Close())
			require.NoError(c, last.Close())
			time.Sleep(time.Second)
			require.False(c, hasSeries())
			require.EqualValues(c, round, refusals()-refusedBefore, "a refusal left with its tenant")
		}
	})
}
