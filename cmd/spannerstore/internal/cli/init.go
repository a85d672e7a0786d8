package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
)

type ddlReport struct {
	SchemaVersion int      `json:"schemaVersion"`
	Statements    []string `json:"statements"`
}

func (r ddlReport) text() string { return strings.Join(r.Statements, ";\n\n") + ";\n" }

type initReport struct {
	Database      string `json:"database"`
	SchemaVersion int    `json:"schemaVersion"`
}

func (r initReport) text() string {
	return fmt.Sprintf("%s is ready, with schema version %d.\n", r.Database, r.SchemaVersion)
}

// setUpCommands are those that come before the first apiserver.
func setUpCommands(g *globals) []*cobra.Command { return []*cobra.Command{newInit(g)} }

func newInit(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Create or upgrade the schema",
		Long: `Create or upgrade the schema. It is safe to repeat, and to interrupt.

On the emulator it creates the instance and the database too.`,
		Example: `  spannerstore init --database projects/acme/instances/prod/databases/cluster

  # The DDL, for review or for Terraform
  spannerstore init --print`,
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	out := addOutput(cmd, formatText)
	printOnly := cmd.Flags().Bool("print", false, "print the DDL, and connect to nothing")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *printOnly {
			return out.print(cmd, ddlReport{schema.Version, schema.Statements()})
		}
		name, err := g.databaseName()
		if err != nil {
			return err
		}
		if !spannerdb.OnEmulator() {
			cmd.PrintErrln("Checking the schema. Spanner can take minutes to create what is missing.")
		}
		if err := spannerdb.EnsureSchema(cmd.Context(), name); err != nil {
			return err
		}
		return out.print(cmd, initReport{name.String(), schema.Version})
	}
	return cmd
}
