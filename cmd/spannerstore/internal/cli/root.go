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

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
)

const databaseVariable = "SPANNERSTORE_DATABASE"

// Main runs the command with the process's arguments, and returns its exit code.
func Main() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	root := newRoot(&globals{ownsProcess: true})
	if cmd, _, err := root.Find(os.Args[1:]); err == nil && cmd.Name() != "serve" {
		klog.SetLogger(klog.New(warningLog{to: escapingWriter{os.Stderr}, silenced: ctx.Done()}))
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
	// ownsProcess lets a command tune Go's runtime.
	ownsProcess bool
}

// New returns the root command.
func New() *cobra.Command { return newRoot(&globals{}) }

func newRoot(g *globals) *cobra.Command {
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
		Version:          thisVersion().String(),
		SilenceUsage:     true,
		PersistentPreRun: escapeMessages,
	}
	root.PersistentFlags().StringVar(&g.database, "database", "",
		"the database, as projects/P/instances/I/databases/D (default $"+databaseVariable+")")
	g.connection.AddFlags(root.PersistentFlags())
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see `%s --help`", err, cmd.CommandPath())
	})
	root.AddCommand(newInit(g), newCheck(g), newStatus(g), newServe(g), newImport(g), newCutover(g), newExport(g), newDrop(g), newOpen(g), newTenant(g))
	root.AddCommand(newVerify(), newTop(g), newLs(g), newGet(g), newWatch(g), newRm(g), newHistory(g), newRestore(g), newVersion())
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

// withEngine runs use on the database, whose schema must be one that this build can serve.
func (g *globals) withEngine(ctx context.Context, use func(*engine.Engine) error) error {
	name, err := g.databaseName()
	if err != nil {
		return err
	}
	database, err := engine.Open(ctx, name)
	if err != nil {
		return err
	}
	defer database.Close()
	return use(database)
}
