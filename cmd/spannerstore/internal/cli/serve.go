package cli

import (
	"context"
	"flag"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.etcd.io/etcd/client/pkg/v3/tlsutil"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/replica"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdapi"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/size"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

func newServe(g *globals) *cobra.Command {
	config := &replica.Config{OwnsProcess: g.ownsProcess}
	var source sourceFlags
	prefix := defaultCluster
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Serve etcd's protocol, for an unmodified kube-apiserver",
		Long: `Serve etcd's protocol, for an unmodified kube-apiserver and for etcdctl.

A replica keeps no state, so any number can serve one database. SIGTERM sends
its clients to the others and lets their requests finish.

With --from-etcd, it passes its clients' calls on to that etcd until "spannerstore
cutover" has moved the cluster. From then on it needs that etcd no more.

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
			name, err := g.databaseName()
			if err != nil {
				return err
			}
			config.Backend.Database, config.Backend.Connection = name.String(), spannerstore.Connection(name.Connection)
			config.Endpoint.Export = g.exportTo
			if config.Source, err = source.forReplica(cmd, prefix); err != nil {
				return err
			}
			return config.Run(cmd.Context())
		},
	}
	addServeFlags(cmd.Flags(), config)
	source.add(cmd, "pass calls on to the etcd at these URLs, until its cutover")
	cmd.Flags().Var(&prefix, "etcd-prefix", "with --from-etcd, the --etcd-prefix of the cluster's apiservers")
	cmd.MarkFlagsMutuallyExclusive("from-etcd", "tenants")
	return cmd
}

// forReplica returns nil without --from-etcd.
func (f *sourceFlags) forReplica(cmd *cobra.Command, prefix keyPrefix) (*spannerstore.EtcdSource, error) {
	if cmd.Flags().Changed("from-etcd") {
		config, err := f.config(prefix)
		return new(spannerstore.EtcdSource(config)), err
	}
	// --cert and --key are easily taken for --cert-file and --key-file.
	for _, name := range []string{"cacert", "cert", "key", "insecure-skip-tls-verify", "insecure-transport", "user", "password", "etcd-prefix"} {
		if cmd.Flags().Changed(name) {
			return nil, fmt.Errorf("--%s describes the etcd of --from-etcd, which is not given; remove it, or see `spannerstore serve --help`", name)
		}
	}
	return nil, nil
}

func addServeFlags(flags *pflag.FlagSet, c *replica.Config) {
	flags.StringSliceVar(&c.ClientURLs, "listen-client-urls", []string{"http://127.0.0.1:2379"}, "where to serve clients, as http, https, unix or unixs URLs")
	flags.StringSliceVar(&c.MetricsURLs, "listen-metrics-urls", nil, "where else to serve the health checks and, to the operator, /metrics")
	flags.BoolVar(&c.AllowAnyone, "insecure-allow-anyone", false, "serve clients without certificates beyond loopback, so that whoever can connect reads and writes every key")
	flags.BoolVar(&c.InsecureMetrics, "insecure-metrics", false, "show /metrics, which name every tenant, to whoever can connect to --listen-metrics-urls")
	flags.StringVar(&c.TLS.CertFile, "cert-file", "", "the server's certificate, for https")
	flags.StringVar(&c.TLS.KeyFile, "key-file", "", "the server's private key")
	flags.StringVar(&c.TLS.TrustedCAFile, "trusted-ca-file", "", "the authority that every https client's certificate must come from")
	flags.BoolVar(&c.TLS.ClientCertAuth, "client-cert-auth", false, "require client certificates, as --trusted-ca-file does")
	flags.StringVar(&c.TLS.CRLFile, "client-crl-file", "", "a list of revoked client certificates, in PEM or DER")
	flags.StringSliceVar(&c.TLS.AllowedHostnames, "client-cert-allowed-hostname", nil, "accept only client certificates for one of these hosts")
	flags.StringSliceVar(&c.TLS.CipherSuites, "cipher-suites", nil, "the cipher suites for TLS 1.2 (default Go's)")
	flags.StringVar(&c.TLS.MinVersion, "tls-min-version", string(tlsutil.TLSVersion12), "TLS1.2 or TLS1.3")
	flags.StringVar(&c.TLS.MaxVersion, "tls-max-version", "", "TLS1.2 or TLS1.3 (default the latest)")
	flags.StringVar(&c.Endpoint.Name, "name", "", "this replica's name in the member list (default the host's name)")
	flags.StringSliceVar(&c.Endpoint.ClientURLs, "advertise-client-urls", nil, "the URLs in the member list (default those listened on)")
	flags.BoolVar(&c.Endpoint.Tenants, "tenants", false, "take the common name in a client's certificate as its tenant, and show it only that tenant's keys")
	flags.StringSliceVar(&c.Endpoint.AdminNames, "admin-name", nil, "a common name that reaches every tenant's keys, and etcd's Auth API")
	flags.Var(bytesQuota(&c.Endpoint.DefaultQuotaBytes), "default-quota", "the most bytes for a tenant that has no --quota (default none)")
	flags.Var(rateQuota(&c.Endpoint.DefaultWritesPerSecond), "default-write-quota", "the most writes a second for a tenant that has no --write-quota (default none)")
	flags.Var((*size.Flag)(&c.Endpoint.MemoryBytes), "memory-budget", "the most memory for the whole replica (default 4Gi)")
	flags.Var((*size.Flag)(&c.Endpoint.TenantMemoryBytes), "tenant-memory", "the most memory for one tenant's connections and calls (default 192Mi)")
	flags.IntVar(&c.Endpoint.MaxRequestBytes, "max-request-bytes", etcdapi.DefaultMaxRequestBytes, "the largest request")
	flags.IntVar(&c.Endpoint.MaxRequests, "max-requests", etcdapi.DefaultMaxRequests, "the most requests in flight, for each tenant")
	flags.IntVar(&c.Endpoint.MaxStreams, "max-streams", etcdapi.DefaultMaxStreams, "the most open streams, for each tenant")
	flags.IntVar(&c.Endpoint.MaxWatches, "max-watches", etcdapi.DefaultMaxWatches, "the most open watches, for each tenant")
	flags.DurationVar(&c.Backend.ProgressInterval, "watch-progress-notify-interval", spannerstore.DefaultProgressInterval,
		"how often an idle watch that asked for progress hears of it")
	flags.BoolVar(&c.Backend.CreateSchema, "spanner-create-schema", false,
		"create the schema if it is missing and, on the emulator, the instance and the database too")
	flags.StringVar((*string)(&c.Backend.Poller), "spanner-poller", string(spannerstore.PollerAuto), "how to read the change stream: auto, follow or window")
	flags.Int64Var(&c.Backend.HistoryBytes, "watch-history-bytes", spannerstore.DefaultHistoryBytes, "the most memory for recent changes")
	flags.DurationVar(&c.Endpoint.DrainDelay, "shutdown-delay", 0,
		"how long to go on serving after SIGTERM, with /readyz failing, while a load balancer takes this replica out")
	flags.DurationVar(&c.DrainTimeout, "shutdown-timeout", 20*time.Second, "how long the requests in flight then have to finish")
	logging := flag.NewFlagSet("", flag.ContinueOnError)
	klog.InitFlags(logging)
	flags.AddGoFlag(logging.Lookup("v"))
}

// etcdFlags are those that serve shares with etcd, which also takes each from a variable such as ETCD_CERT_FILE.
var etcdFlags = []string{
	"name", "listen-client-urls", "advertise-client-urls", "listen-metrics-urls", "max-request-bytes", "watch-progress-notify-interval",
	"cert-file", "key-file", "trusted-ca-file", "client-cert-auth", "client-crl-file", "client-cert-allowed-hostname",
	"cipher-suites", "tls-min-version", "tls-max-version",
}

// takeEtcdVariables sets the flags that were not given.
func takeEtcdVariables(flags *pflag.FlagSet) error {
	for _, name := range etcdFlags {
		variable := "ETCD_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		switch value := strings.TrimSpace(os.Getenv(variable)); {
		case value == "":
		case flags.Changed(name):
			klog.InfoS("A flag overrides a variable", "flag", name, "variable", variable)
		default:
			if err := flags.Set(name, value); err != nil {
				return fmt.Errorf("%s: %w", variable, err)
			}
			klog.InfoS("A variable sets a flag", "variable", variable, "value", value)
		}
	}
	return nil
}

// exportTo has a connection of its own, so that no request waits behind its scan.
func (g *globals) exportTo(ctx context.Context, prefix, path string) error {
	return g.withEngine(ctx, func(database *engine.Engine) error {
		_, err := transfer.Export(ctx, database, path, transfer.ExportOptions{Prefix: prefix, Progress: progress.Silent{}})
		return err
	})
}
