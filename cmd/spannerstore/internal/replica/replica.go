// Package replica is the process that `spannerstore serve` runs: an etcd endpoint
// with its listeners, its TLS files and its limit on memory.
package replica

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/budget"
	"github.com/spannerstore/spannerstore/internal/etcdapi"
)

// Config is the flags of serve, and errors call its fields by their flags' names.
type Config struct {
	Backend  spannerstore.Config
	Endpoint spannerstore.EtcdConfig
	// Source is nil without --from-etcd.
	Source                       *spannerstore.EtcdSource
	TLS                          TLS
	ClientURLs, MetricsURLs      []string
	AllowAnyone, InsecureMetrics bool
	DrainTimeout                 time.Duration
	// OwnsProcess lets the replica set Go's memory limit.
	OwnsProcess bool
}

// Validate fills in the defaults, and refuses flags that do not fit together or would let strangers in.
func (c *Config) Validate() error {
	e, history := &c.Endpoint, c.Backend.HistoryBytes
	// A larger history than usual comes on top of the default.
	e.MemoryBytes = cmp.Or(e.MemoryBytes, etcdapi.DefaultMemoryBytes+max(history-spannerstore.DefaultHistoryBytes, 0))
	host, _ := os.Hostname() // Without one, the endpoint has a default.
	e.Name = cmp.Or(e.Name, host)
	switch {
	case e.MemoryBytes < history+etcdapi.LeastMemoryBytes:
		return fmt.Errorf("--memory-budget must be at least %s more than --watch-history-bytes, which is %s",
			humanize.IBytes(etcdapi.LeastMemoryBytes), humanize.IBytes(uint64(history)))
	case e.TenantMemoryBytes != 0 && e.TenantMemoryBytes < etcdapi.LeastTenantMemoryBytes:
		return fmt.Errorf("--tenant-memory must be at least %s", humanize.IBytes(etcdapi.LeastTenantMemoryBytes))
	case !e.Tenants && (len(e.AdminNames) > 0 || e.DefaultQuotaBytes > 0 || e.DefaultWritesPerSecond > 0 || e.TenantMemoryBytes > 0):
		return errors.New("--admin-name, --default-quota, --default-write-quota and --tenant-memory need --tenants")
	case min(e.MaxRequestBytes, e.MaxRequests, e.MaxStreams, e.MaxWatches) < 1:
		return errors.New("--max-request-bytes, --max-requests, --max-streams and --max-watches must be at least 1")
	case e.MaxRequestBytes > 2*spannerstore.MaxValueBytes:
		return fmt.Errorf("--max-request-bytes can be at most %d, as no value may be larger than %d", 2*spannerstore.MaxValueBytes, spannerstore.MaxValueBytes)
	case e.DrainDelay < 0 || c.DrainTimeout < 0:
		return errors.New("--shutdown-delay and --shutdown-timeout must not be negative")
	}
	if err := c.checkWhoGetsIn(); err != nil {
		return err
	}
	return c.TLS.prepare()
}

// Run serves until ctx ends or a listener fails, and then lets the requests in flight finish.
func (c *Config) Run(ctx context.Context) error {
	if err := c.Validate(); err != nil {
		return err
	}
	// Listening comes first, so that a replica whose port is taken writes nothing.
	clients, err := c.listen(ctx, "--listen-client-urls", c.ClientURLs)
	defer closeAll(clients)
	if err != nil {
		return err
	}
	metrics, err := c.listen(ctx, "--listen-metrics-urls", c.MetricsURLs)
	defer closeAll(metrics)
	if err != nil {
		return err
	}
	backend, err := spannerstore.Open(ctx, c.Backend)
	if err != nil {
		return err
	}
	defer backend.Close()
	var urls []string
	for _, l := range clients {
		// This has the port that the system chose.
		urls = append(urls, l.scheme+"://"+l.Addr().String())
	}
	if len(c.Endpoint.ClientURLs) == 0 {
		c.Endpoint.ClientURLs = urls
	}
	endpoint, err := c.newEndpoint(ctx, backend)
	if err != nil {
		return err
	}
	klog.InfoS("Serving etcd's protocol", "database", c.Backend.Database, "urls", urls, "tenants", c.Endpoint.Tenants)
	return c.serve(ctx, endpoint, clients, metrics)
}

func (c *Config) newEndpoint(ctx context.Context, backend *spannerstore.Backend) (*spannerstore.EtcdEndpoint, error) {
	if c.Source == nil {
		return backend.NewEtcdEndpoint(c.Endpoint), nil
	}
	return backend.NewEtcdEndpointFrom(ctx, *c.Source, c.Endpoint)
}

func (c *Config) serve(ctx context.Context, endpoint *spannerstore.EtcdEndpoint, clients, metrics []listener) error {
	// The health checks, the checks of open connections and the memory limit go on while the endpoint drains.
	untilDrained, drained := context.WithCancel(context.WithoutCancel(ctx))
	serving, ending := errgroup.WithContext(ctx)
	for _, l := range clients {
		serving.Go(func() error { return endpoint.Serve(l.Listener) })
	}
	// An old connection gets no time to finish, so that strangers cannot make a probe wait.
	connections := budget.NewConnections(mostMetricsConnections, 0)
	for _, l := range metrics {
		serving.Go(func() error { return serveMetrics(untilDrained, l, c.metricsHandler(l.address, endpoint), connections) })
	}
	var chores sync.WaitGroup
	defer chores.Wait()
	if c.TLS.loaded != nil && c.TLS.TrustedCAFile != "" {
		chores.Go(func() { disconnectUntrusted(untilDrained, c.TLS.currentTrust, endpoint.Disconnect) })
	}
	if c.OwnsProcess {
		chores.Go(func() { limitGarbage(untilDrained, c.Endpoint.MemoryBytes) })
	}
	<-ending.Done()
	klog.InfoS("Shutting down", "delay", c.Endpoint.DrainDelay, "timeout", c.DrainTimeout)
	draining, cancel := context.WithTimeout(untilDrained, c.Endpoint.DrainDelay+c.DrainTimeout)
	defer cancel()
	endpoint.Drain(draining)
	drained()
	return serving.Wait()
}
