package etcdapi_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/test/bufconn"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/component-base/metrics/testutil"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

const ms = time.Millisecond

// cluster is replicas on one fake Spanner. Clients reach them through memory.
type cluster struct {
	*testing.T
	fake      *fakespanner.Spanner
	authority *certs.Authority
	replicas  map[string]*replica
	// historyBytes is for the replicas started next.
	historyBytes int64
	// smallWindows keeps the next clients from taking in what they have not asked for, as gRPC's otherwise do up to 16 MiB.
	smallWindows bool
}

type replica struct {
	*spannerstore.EtcdEndpoint
	address  string
	listener *bufconn.Listener
	spanner  *fakespanner.Client
	store    *kv.Store
	tenants  bool
}

func newCluster(t *testing.T, config fakespanner.Config) *cluster {
	return &cluster{T: t, fake: fakespanner.New(config), authority: certs.NewAuthority(), replicas: map[string]*replica{}}
}

// simulate runs a test in virtual time, with production's latencies.
func simulate(t *testing.T, run func(*cluster)) {
	testkit.QuietLogs(t)
	testkit.InVirtualTime(t, func(t *testing.T) { run(newCluster(t, fakespanner.Production)) })
}

func (c *cluster) start(config spannerstore.EtcdConfig) *replica {
	r := &replica{address: fmt.Sprint("127.0.0.1:", len(c.replicas)+1), listener: bufconn.Listen(64 << 10), tenants: config.Tenants}
	r.spanner, c.replicas[r.address] = c.fake.Connect(r.address), r
	tuned := tuning.Tuning{
		Client: r.spanner, KV: kv.Options{Transactions: kv.ProductionTransactions, Seed: uint64(len(c.replicas))},
		Opened: func(store *kv.Store) { r.store = store },
	}
	backend, err := spannerstore.Open(tuned.In(c.Context()), spannerstore.Config{
		Database: enginetest.FakeDatabase, Poller: spannerstore.PollerFollow, HistoryBytes: c.historyBytes,
	})
	require.NoError(c, err)
	r.EtcdEndpoint = backend.NewEtcdEndpoint(config)
	var listener net.Listener = r.listener
	if config.Tenants {
		secured := c.authority.Config("server")
		secured.NextProtos = []string{"http/1.1", "h2"}
		listener = tls.NewListener(listener, secured)
	}
	var serving sync.WaitGroup
	serving.Go(func() { assert.NoError(c, r.Serve(listener)) })
	c.Cleanup(func() {
		r.Close()
		serving.Wait()
		backend.Close()
	})
	return r
}

// command connects as the spannerstore command does.
func (c *cluster) command() enginetest.Process { return enginetest.On(c, c.fake.Connect("command")) }

// client is etcd's own. The name counts only if the replicas have tenants.
func (c *cluster) client(name string, replicas ...*replica) *clientv3.Client {
	config, listeners := clientv3.Config{Logger: zap.NewNop(), MaxCallSendMsgSize: 8 << 20}, map[string]*bufconn.Listener{}
	for _, r := range replicas {
		config.Endpoints = append(config.Endpoints, r.address)
	}
	for address, r := range c.replicas {
		listeners[address] = r.listener
	}
	if replicas[0].tenants {
		config.TLS = c.authority.Config(name)
	}
	config.DialOptions = []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		return listeners[address].DialContext(ctx)
	})}
	if c.smallWindows {
		config.DialOptions = append(config.DialOptions, grpc.WithStaticStreamWindowSize(64<<10))
	}
	client, err := clientv3.New(config)
	require.NoError(c, err)
	c.Cleanup(func() { _ = client.Close() })
	return client
}

func (c *cluster) put(client *clientv3.Client, key, value string, options ...clientv3.OpOption) int64 {
	c.Helper()
	response, err := client.Put(c.Context(), key, value, options...)
	require.NoError(c, err)
	return response.Header.Revision
}

// repeat runs work again and again in so many goroutines, until stop.
func (c *cluster) repeat(goroutines int, work func(ctx context.Context, id int)) (stop func()) {
	ctx, cancel := context.WithCancel(c.Context())
	var working sync.WaitGroup
	for id := range goroutines {
		working.Go(func() {
			for ctx.Err() == nil {
				work(ctx, id)
			}
		})
	}
	return func() {
		cancel()
		working.Wait()
	}
}

// metric returns the sum of the series of a metric that have some labels.
func (c *cluster) metric(name string, labels map[string]string) (sum float64) {
	families, err := legacyregistry.DefaultGatherer.Gather()
	require.NoError(c, err)
	for _, family := range families {
		for _, series := range family.GetMetric() {
			if family.GetName() == "spannerstore_"+name && testutil.LabelsMatch(series, labels) {
				sum += series.GetGauge().GetValue() + series.GetCounter().GetValue()
			}
		}
	}
	return sum
}

// fetch asks for a path on the client port.
func (c *cluster) fetch(r *replica, path string) (code int, body string) {
	transport := &http.Transport{
		DialContext:     func(ctx context.Context, _, _ string) (net.Conn, error) { return r.listener.DialContext(ctx) },
		TLSClientConfig: c.authority.Config("a"), ForceAttemptHTTP2: true,
	}
	defer transport.CloseIdleConnections()
	scheme := "http://"
	if r.tenants {
		scheme = "https://"
	}
	response, err := (&http.Client{Transport: transport}).Get(scheme + r.address + path)
	require.NoError(c, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(c, err)
	return response.StatusCode, string(text)
}

func TestDrainFailsNoRequestAndLosesNoEvent(t *testing.T) {
	simulate(t, func(c *cluster) {
		const writers, each = 8, 50
		a, b := c.start(spannerstore.EtcdConfig{}), c.start(spannerstore.EtcdConfig{})
		client := c.client("", a, b)
		// Calls go to the replicas in turn, so each has one of two streams.
		var watches []clientv3.WatchChan
		for _, ctx := range []context.Context{c.Context(), clientv3.WithRequireLeader(c.Context())} {
			watches = append(watches, client.Watch(ctx, "/", clientv3.WithPrefix()))
		}
		var writing sync.WaitGroup
		for writer := range writers {
			writing.Go(func() {
				for i := range each {
					_, err := client.Put(c.Context(), fmt.Sprintf("/%d/%d", writer, i), "")
					assert.NoError(c, err)
				}
			})
		}
		time.Sleep(300 * ms)
		started := time.Now()
		a.Drain(c.Context())
		require.Less(c, time.Since(started), 2*time.Second)
		writing.Wait()
		require.Len(c, c.fake.Log(), writers*each)
		for _, w := range watches {
			for i, event := range c.events(w, writers*each) {
				require.Equal(c, c.fake.Log()[i].Key, string(event.Kv.Key))
			}
		}
	})
}

func TestDrainDelayServesWhileUnready(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{DrainDelay: 10 * time.Second})
		var draining sync.WaitGroup
		started := time.Now()
		draining.Go(func() { r.Drain(c.Context()) })
		synctest.Wait()
		code, body := c.fetch(r, "/readyz")
		require.Equal(c, http.StatusServiceUnavailable, code)
		require.Contains(c, body, "shutting down")

		client := c.client("", r)
		w := client.Watch(c.Context(), "/k")
		c.put(client, "/k", "v")
		c.events(w, 1)
		draining.Wait()
		require.GreaterOrEqual(c, time.Since(started), 10*time.Second)
	})
}

func TestDrainGivesUpAtItsDeadline(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{})
		client, failed := c.client("", r), make(chan error)
		r.spanner.Freeze(time.Minute)
		go func() {
			_, err := client.Put(c.Context(), "/k", "")
			failed <- err
		}()
		synctest.Wait()
		ctx, cancel := context.WithTimeout(c.Context(), time.Second)
		defer cancel()
		started := time.Now()
		r.Drain(ctx)
		require.Equal(c, time.Second, time.Since(started))
		require.Error(c, <-failed)
	})
}

func TestLimitsGiveEtcdsErrorsAtOnce(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{Tenants: true, MaxRequests: 1, MaxStreams: 1, MaxWatches: 2})
		client, other, ctx := c.client("a", r), c.client("b", r), c.Context()
		first, stopFirst := context.WithCancel(ctx)
		client.Watch(first, "/a/1")
		client.Watch(ctx, "/a/2")
		slow := make(chan int64)
		go func() { slow <- c.put(client, "/a/slow", "") }()
		synctest.Wait()

		started := time.Now()
		_, err := client.Get(ctx, "/a/k")
		require.ErrorIs(c, err, rpctypes.ErrTooManyRequests, "a second request")
		refused := <-client.Watch(ctx, "/a/3")
		require.ErrorContains(c, refused.Err(), rpctypes.ErrTooManyRequests.Error(), "a third watch")
		refused = <-client.Watch(clientv3.WithRequireLeader(ctx), "/a/3")
		require.ErrorIs(c, refused.Err(), rpctypes.ErrTooManyRequests, "a second stream")
		_, err = other.Put(ctx, "/b/k", strings.Repeat("v", spannerstore.MaxValueBytes))
		require.ErrorIs(c, err, rpctypes.ErrRequestTooLarge)
		_, err = other.Put(ctx, "/b/"+strings.Repeat("k", spannerstore.MaxKeyBytes), "")
		require.ErrorIs(c, err, rpctypes.ErrRequestTooLarge)
		require.Zero(c, time.Since(started))

		others := other.Watch(ctx, "/b/k")
		c.put(other, "/b/k", "")
		c.events(others, 1)
		<-slow
		stopFirst()
		synctest.Wait()
		third := client.Watch(ctx, "/a/3")
		c.put(client, "/a/3", "")
		c.events(third, 1)
	})
}

func TestHTTPSaysWhyAReplicaCannotServe(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{})
		c.put(c.client("", r), "k", "v")
		for path, want := range map[string]string{
			"/version": `"etcdserver":"3.7.0"`, "/health": `"health":"true"`, "/livez": "ok", "/readyz": "ok",
			"/metrics": `spannerstore_endpoint_requests_total{code="OK",database="projects/test/instances/test/databases/test",method="Put",tenant=""}`,
		} {
			code, body := c.fetch(r, path)
			require.Equal(c, http.StatusOK, code, path)
			require.Contains(c, body, want)
		}
		c.fake.SetFaults(fakespanner.Faults{FailRead: 1})
		for path, want := range map[string]int{"/health": http.StatusServiceUnavailable, "/readyz": http.StatusServiceUnavailable, "/livez": http.StatusOK} {
			code, body := c.fetch(r, path)
			require.Equal(c, want, code, path)
			require.Equal(c, want != http.StatusOK, strings.Contains(body, fakespanner.ErrInjected.Error()), body)
		}
	})
}

func TestHealthServiceFollowsTheReplica(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(withTenants)
		health := healthpb.NewHealthClient(c.client("blue", r).ActiveConnection())
		changes, err := health.Watch(c.Context(), &healthpb.HealthCheckRequest{})
		require.NoError(c, err)
		requireStatus := func(want healthpb.HealthCheckResponse_ServingStatus) {
			watched, err := changes.Recv()
			require.NoError(c, err)
			require.Equal(c, want, watched.Status)
			checked, err := health.Check(c.Context(), &healthpb.HealthCheckRequest{})
			require.NoError(c, err)
			require.Equal(c, want, checked.Status)
		}
		requireStatus(healthpb.HealthCheckResponse_SERVING)
		r.spanner.Freeze(time.Minute)
		requireStatus(healthpb.HealthCheckResponse_NOT_SERVING)
		requireStatus(healthpb.HealthCheckResponse_SERVING)

		started := time.Now()
		r.Drain(c.Context())
		require.Less(c, time.Since(started), 2*time.Second)
		last, err := changes.Recv()
		require.NoError(c, err)
		require.Equal(c, healthpb.HealthCheckResponse_NOT_SERVING, last.Status)
	})
}
