// Package apiserver builds upstream's kube-apiserver, unpatched, with Cloud
// Spanner as a storage backend. A custom build needs only
//
//	os.Exit(cli.Run(apiserver.NewCommand()))
//
// or [NewCommandWith], to set hooks and the Spanner clients' options.
package apiserver

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	_ "time/tzdata" // CronJobs name time zones, and images often lack the files.

	"github.com/spf13/cobra"
	"k8s.io/apiserver/pkg/server/flagz"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/client-go/rest"
	cliflag "k8s.io/component-base/cli/flag"
	"k8s.io/component-base/cli/globalflag"
	"k8s.io/component-base/logs"
	logsapi "k8s.io/component-base/logs/api/v1"
	_ "k8s.io/component-base/logs/json/register"          // --logging-format=json
	_ "k8s.io/component-base/metrics/prometheus/clientgo" // rest_client_* and workqueue_* metrics
	_ "k8s.io/component-base/metrics/prometheus/version"  // kubernetes_build_info
	"k8s.io/component-base/term"
	"k8s.io/component-base/version/verflag"
	kubeoptions "k8s.io/kubernetes/cmd/kube-apiserver/app/options"

	"github.com/spannerstore/spannerstore/options"
)

const description = `The Kubernetes API server. With --storage-backend=spanner it keeps the cluster's
state in the Cloud Spanner database that --spanner-database names, and needs no
etcd. Without that flag it is the stock server.`

// NewCommand returns the kube-apiserver command. It takes over SIGINT and
// SIGTERM, so a process can call it only once.
//
// Upstream's command cannot be wrapped, as it keeps its options to itself.
func NewCommand() *cobra.Command { return NewCommandWith(func(*options.Options) {}) }

// NewCommandWith is NewCommand for a build that sets what has no flag, such as
// Hooks and Config.ClientOptions. configure runs before the flags are parsed, so
// they override it.
func NewCommandWith(configure func(*options.Options)) *cobra.Command {
	kube := kubeoptions.NewServerRunOptions()
	spanner := options.New(kube.Etcd)
	configure(spanner)

	cmd := &cobra.Command{
		Use:          "kube-apiserver",
		Long:         description,
		SilenceUsage: true,
		Args:         noArguments,
		PersistentPreRunE: func(*cobra.Command, []string) error {
			// The server's own clients would log the warnings that it sends them.
			rest.SetDefaultWarningHandler(rest.NoWarnings{})
			return kube.GenericServerRunOptions.ComponentGlobalsRegistry.Set()
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			verflag.PrintAndExitIfRequested()
			if err := logsapi.ValidateAndApply(kube.Logs, utilfeature.DefaultFeatureGate); err != nil {
				return err
			}
			cliflag.PrintFlags(cmd.Flags())
			return run(cmd.Context(), kube, spanner)
		},
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	cmd.SetContext(ctx)

	sections := kube.Flags()
	spanner.AddFlags(sections.FlagSet("etcd"))
	global := sections.FlagSet("global")
	verflag.AddFlags(global)
	globalflag.AddGlobalFlags(global, cmd.Name(), logs.SkipLoggingConfigurationFlags())
	for _, section := range sections.FlagSets {
		cmd.Flags().AddFlagSet(section)
	}
	kube.Flagz = flagz.NamedFlagSetsReader{FlagSets: sections}

	width, _, _ := term.TerminalSize(cmd.OutOrStdout()) // Not a terminal: 0, no wrapping.
	cliflag.SetUsageAndHelpFunc(cmd, sections, width)
	return cmd
}

// noArguments lets empty arguments pass, as upstream does: unit files and
// scripts produce them from unset variables.
func noArguments(cmd *cobra.Command, args []string) error {
	for _, arg := range args {
		if arg != "" {
			return fmt.Errorf("%s takes only flags, but got %q", cmd.Name(), arg)
		}
	}
	return nil
}
