package cli

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdapi"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/size"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

type serveOptions struct {
	backend      spannerstore.Config
	endpoint     spannerstore.EtcdConfig
	listening    listening
	drainTimeout time.Duration
}

func newServe(g *globals) *cobra.Command {
	o := &serveOptions{}
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Serve etcd's protocol, for an unmodified kube-apiserver",
		Long: `Serve etcd's protocol, for an unmodified kube-apiserver and for etcdctl.

A replica keeps no state, so any number can serve one database. SIGTERM sends
its clients to the others and lets their requests finish.

A flag that etcd has too can also be set as etcd allows, in a variable such as
ETCD_TRUSTED_CA_FILE.`,
		Example: `  spannerstore serve --listen-client-urls http://127.0.0.1:2379
  kube-apiserver --etcd-servers http://127.0.0.1:2379 ...`,
		Args: takes(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			klog.LogToStderr(true)
			if err := takeEtcdVariables(cmd.Flags()); err != nil {
				return err
			}
			return o.run(cmd.Context(), g)
		},
	}
	flags := cmd.Flags()
	o.listening.addFlags(flags)
	flags.StringVar(&o.endpoint.Name, "name", "", "this replica's name in the member list (default the host's name)")
	flags.StringSliceVar(&o.endpoint.ClientURLs, "advertise-client-urls", nil, "the URLs in the member list (default those listened on)")
	flags.BoolVar(&o.endpoint.Tenants, "tenants", false, "confine each client to the tenant that its certificate's common name names")
	flags.StringSliceVar(&o.endpoint.AdminNames, "admin-name", nil, "a common name that reaches every tenant's keys, and etcd's Auth API")
	flags.Var(bytesQuota(&o.endpoint.DefaultQuotaBytes), "default-quota", "the most bytes for a tenant that has no --quota (default none)")
	flags.Var(rateQuota(&o.endpoint.DefaultWritesPerSecond), "default-write-quota", "the most writes a second for a tenant that has no --write-quota (default none)")
	flags.Var((*size.Flag)(&o.endpoint.MemoryBytes), "memory-budget", "the most memory for the whole replica (default 4Gi)")
	flags.Var((*size.Flag)(&o.endpoint.TenantMemoryBytes), "tenant-memory", "the most memory for one tenant's connections and calls (default 192Mi)")
	flags.IntVar(&o.endpoint.MaxRequestBytes, "max-request-bytes", etcdapi.DefaultMaxRequestBytes, "the largest request")
	flags.IntVar(&o.endpoint.MaxRequests, "max-requests", etcdapi.DefaultMaxRequests, "the most requests in flight, for each tenant")
	flags.IntVar(&o.endpoint.MaxStreams, "max-streams", etcdapi.DefaultMaxStreams, "the most open streams, for each tenant")
	flags.IntVar(&o.endpoint.MaxWatches, "max-watches", etcdapi.DefaultMaxWatches, "the most open watches, for each tenant")
	flags.DurationVar(&o.backend.ProgressInterval, "watch-progress-notify-interval", spannerstore.DefaultProgressInterval,
		"how often an idle watch that asked for progress hears of it")
	flags.BoolVar(&o.backend.CreateSchema, "spanner-create-schema", false,
		"create the schema if it is missing and, on the emulator, the instance and the database too")
	flags.StringVar((*string)(&o.backend.Poller), "spanner-poller", string(spannerstore.PollerAuto), "how to read the change stream: auto, follow or window")
	flags.Int64Var(&o.backend.HistoryBytes, "watch-history-bytes", spannerstore.DefaultHistoryBytes, "the most memory for recent changes")
	flags.DurationVar(&o.endpoint.DrainDelay, "shutdown-delay", 0,
		"how long to go on serving after SIGTERM, with /readyz failing, while a load balancer takes this replica out")
	flags.DurationVar(&o.drainTimeout, "shutdown-timeout", 20*time.Second, "how long the requests in flight then have to finish")
	logging := flag.NewFlagSet("", flag.ContinueOnError)
	klog.InitFlags(logging)
	flags.AddGoFlag(logging.Lookup("v"))
	return cmd
}

func (o *serveOptions) validate() error {
	e := &o.endpoint
	// A larger history than usual comes on top of the default.
	e.MemoryBytes = cmp.Or(e.MemoryBytes, etcdapi.DefaultMemoryBytes+max(o.backend.HistoryBytes-spannerstore.DefaultHistoryBytes, 0))
	switch {
	case e.MemoryBytes < o.backend.HistoryBytes+etcdapi.LeastMemoryBytes:
		return fmt.Errorf("--memory-budget must be at least %s more than --watch-history-bytes, which is %s", byteSize(etcdapi.LeastMemoryBytes), byteSize(o.backend.HistoryBytes))
	case e.TenantMemoryBytes != 0 && e.TenantMemoryBytes < etcdapi.LeastTenantMemoryBytes:
		return fmt.Errorf("--tenant-memory must be at least %s", byteSize(etcdapi.LeastTenantMemoryBytes))
	case !e.Tenants && (len(e.AdminNames) > 0 || e.DefaultQuotaBytes > 0 || e.DefaultWritesPerSecond > 0 || e.TenantMemoryBytes > 0):
		return errors.New("--admin-name, --default-quota, --default-write-quota and --tenant-memory need --tenants")
	case min(e.MaxRequestBytes, e.MaxRequests, e.MaxStreams, e.MaxWatches) < 1:
		return errors.New("--max-request-bytes, --max-requests, --max-streams and --max-watches must be at least 1")
	case e.MaxRequestBytes > 2*spannerstore.MaxValueBytes:
		return fmt.Errorf("--max-request-bytes can be at most %d, as no value may be larger than %d", 2*spannerstore.MaxValueBytes, spannerstore.MaxValueBytes)
	case e.DrainDelay < 0 || o.drainTimeout < 0:
		return errors.New("--shutdown-delay and --shutdown-timeout must not be negative")
	}
	return o.listening.validate(o.endpoint.Tenants)
}

func (o *serveOptions) run(ctx context.Context, g *globals) error {
	name, err := g.databaseName()
	if err = cmp.Or(err, o.validate()); err != nil {
		return err
	}
	if g.ownsProcess {
		var limiting wait.Group
		defer limiting.Wait()
		running, stop := context.WithCancel(context.WithoutCancel(ctx))
		defer stop()
		limiting.Start(func() { limitGarbage(running, o.endpoint.MemoryBytes) })
	}
	// A port that is taken shows before the first commit does.
	listeners, err := o.listening.open(ctx)
	if err != nil {
		return err
	}
	defer listeners.close()
	o.backend.Database, o.backend.Connection = name.String(), spannerstore.Connection(name.Connection)
	backend, err := spannerstore.Open(ctx, o.backend)
	if err != nil {
		return err
	}
	defer backend.Close()

	host, _ := os.Hostname() // Without one, the endpoint has a default.
	o.endpoint.Name = cmp.Or(o.endpoint.Name, host)
	if len(o.endpoint.ClientURLs) == 0 {
		o.endpoint.ClientURLs = listeners.clientURLs
	}
	o.endpoint.Export = g.exportTo
	klog.InfoS("Serving etcd's protocol", "database", name, "urls", listeners.clientURLs, "tenants", o.endpoint.Tenants)
	return o.serve(ctx, backend.NewEtcdEndpoint(o.endpoint), listeners)
}

// serve drains the endpoint when ctx ends or a listener fails.
func (o *serveOptions) serve(ctx context.Context, endpoint *spannerstore.EtcdEndpoint, listeners *listeners) error {
	serving, ending := errgroup.WithContext(ctx)
	for _, listener := range listeners.clients {
		serving.Go(func() error { return endpoint.Serve(listener) })
	}
	var metricsServers []*http.Server
	connections := newMetricsConnections()
	for _, listener := range listeners.metrics {
		server := newMetricsServer(ending, o.metricsHandler(listener, endpoint), connections)
		metricsServers = append(metricsServers, server)
		serving.Go(func() error {
			if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
				return err
			}
			return nil
		})
	}
	if revoked := &o.listening.tls.revoked; revoked.path != "" {
		serving.Go(func() error {
			revoked.enforce(ending, endpoint.Disconnect)
			return nil
		})
	}
	<-ending.Done()
	klog.InfoS("Shutting down", "delay", o.endpoint.DrainDelay, "timeout", o.drainTimeout)
	draining, cancel := context.WithTimeout(context.WithoutCancel(ctx), o.endpoint.DrainDelay+o.drainTimeout)
	defer cancel()
	endpoint.Drain(draining)
	var err error
	for _, server := range metricsServers {
		err = errors.Join(err, server.Close())
	}
	return errors.Join(err, serving.Wait())
}

// exportTo has a connection of its own, so that no request waits behind its scan.
func (g *globals) exportTo(ctx context.Context, prefix, path string) error {
	return g.withEngine(ctx, func(database *engine.Engine) error {
		_, err := transfer.Export(ctx, database, path, transfer.ExportOptions{Prefix: prefix, Progress: progress.Silent{}})
		return err
	})
}
