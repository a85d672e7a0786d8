// Package cli is the spannerstore command.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
)

const databaseVariable = "SPANNERSTORE_DATABASE"

// Main runs the command with the process's arguments, and returns its exit code.
func Main() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	root := New()
	if cmd, _, err := root.Find(os.Args[1:]); err == nil && cmd.Name() != "serve" {
		klog.SetLogger(klog.New(warningLog{to: os.Stderr, silenced: ctx.Done()}))
		nameInterruption(cmd)
	}
	if err := root.ExecuteContext(ctx); err != nil {
		return 1
	}
	return 0
}

// globals are the flags that every subcommand takes.
type globals struct {
	database   string
	connection spannerdb.Connection
}

// New returns the root command.
func New() *cobra.Command {
	root := &cobra.Command{
		Use:   "spannerstore",
		Short: "Set up, migrate, back up and inspect Kubernetes state in Cloud Spanner",
		Long: `Set up, migrate, back up and inspect Kubernetes state in Cloud Spanner.

It signs in with Application Default Credentials, or uses the emulator that
SPANNER_EMULATOR_HOST names.`,
		Example: `  export SPANNERSTORE_DATABASE=projects/acme/instances/prod/databases/cluster
  spannerstore init
  spannerstore import snapshot.db
  spannerstore status`,
		Version:      thisVersion().String(),
		SilenceUsage: true,
	}
	g := &globals{}
	root.PersistentFlags().StringVar(&g.database, "database", "",
		"the database, as projects/P/instances/I/databases/D (default $"+databaseVariable+")")
	g.connection.AddFlags(root.PersistentFlags())
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see `%s --help`", err, cmd.CommandPath())
	})
	root.AddCommand(newDrop(g))
	root.AddCommand(setUpCommands(g)...)
	root.AddCommand(newImport(g), newExport(g), newStatus(g), newLs(g), newGet(g), newWatch(g), newRm(g), newServe(g))
	root.AddCommand(newHistory(g), newRestore(g), newVersion())
	return root
}

// takes accepts from least to most arguments, and otherwise shows how to call the command.
func takes(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return fmt.Errorf("wrong number of arguments; usage: %s", cmd.UseLine())
		}
		return nil
	}
}

// databaseName returns the database, with the connection that leads to it.
func (g *globals) databaseName() (spannerdb.Name, error) {
	name := g.database
	if name == "" {
		name = os.Getenv(databaseVariable)
	}
	if name == "" {
		return spannerdb.Name{}, errors.New("name the database with --database projects/P/instances/I/databases/D, or in " + databaseVariable)
	}
	parsed, err := spannerdb.ParseName(name)
	parsed.Connection = g.connection
	return parsed, errors.Join(err, g.connection.Validate())
}

// withStore runs use on the database, whose schema must be one that this build can serve.
func (g *globals) withStore(ctx context.Context, use func(*kv.Store) error) error {
	name, err := g.databaseName()
	if err != nil {
		return err
	}
	client, err := spannerdb.Connect(ctx, name)
	if err != nil {
		return err
	}
	defer client.Close()
	store := newStore(client, name)
	defer store.Close()
	return use(store)
}

func newStore(client *spannerdb.Client, name spannerdb.Name) *kv.Store {
	options := kv.Options{Database: name.String()}
	if !name.Connection.Emulated() {
		// An import has ten commits queued, and waits only for their round trips.
		options.Transactions = kv.ProductionTransactions
	}
	return kv.New(client, options)
}
