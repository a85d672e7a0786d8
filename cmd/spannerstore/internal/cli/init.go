package cli

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/prometheus/common/model"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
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

func newInit(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Create or upgrade the schema",
		Long: `Create or upgrade the schema. It is safe to repeat, and to interrupt.

On the emulator it creates the instance and the database too.`,
		Example: `  spannerstore init --database projects/acme/instances/prod/databases/cluster

  # Keep more versions than an hour's, for "export --at". That costs Spanner CPU.
  spannerstore init --version-retention 6h

  # The DDL, for review or for Terraform
  spannerstore init --print`,
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	out := addOutput(cmd, formatText)
	printOnly := cmd.Flags().Bool("print", false, "print the DDL, and connect to nothing")
	var retention versionRetention
	cmd.Flags().Var(&retention, "version-retention", "how long Spanner keeps old versions, from 1h to 7d (default unchanged)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *printOnly && retention == 0 {
			return out.print(cmd, ddlReport{schema.Version, schema.Statements()})
		}
		name, err := g.databaseName()
		if err != nil {
			return err
		}
		if *printOnly {
			statements := append(schema.Statements(), schema.SetVersionRetention(name.Database, time.Duration(retention)))
			return out.print(cmd, ddlReport{schema.Version, statements})
		}
		if !name.Connection.Emulated() {
			cmd.PrintErrln("Checking the schema. Spanner can take minutes to create what is missing.")
		}
		if err := spannerdb.EnsureSchema(cmd.Context(), name); err != nil {
			return err
		}
		if retention != 0 {
			if err := spannerdb.SetVersionRetention(cmd.Context(), name, time.Duration(retention)); err != nil {
				return err
			}
		}
		// Opening the database migrates the rows of early releases.
		return g.withEngine(cmd.Context(), func(*engine.Engine) error { return out.print(cmd, initReport{name.String(), schema.Version}) })
	}
	return cmd
}

// versionRetention is the --version-retention flag. It is zero if not given.
type versionRetention time.Duration

func (*versionRetention) Type() string   { return "period" }
func (*versionRetention) String() string { return "" }

func (r *versionRetention) Set(text string) error {
	parsed, err := model.ParseDuration(strings.ToLower(strings.TrimSpace(text)))
	if period := time.Duration(parsed); err != nil || period < schema.LeastVersionRetention || period > schema.MostVersionRetention {
		return errors.New("give a period from 1h to 7d in whole units, such as 90m, 36h or 3d")
	}
	*r = versionRetention(parsed)
	return nil
}
