package cli

import (
	"fmt"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/schema"
)

// version is set by the linker. go install records the module's version instead.
var version string

func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		return info.Main.Version
	}
	return version
}

type versionReport struct {
	Version       string `json:"version"`
	SchemaVersion int    `json:"schemaVersion"`
}

func thisVersion() versionReport { return versionReport{buildVersion(), schema.Version} }

func (r versionReport) String() string {
	return fmt.Sprintf("%s (schema version %d)", r.Version, r.SchemaVersion)
}

func (r versionReport) text() string { return "spannerstore version " + r.String() + "\n" }

func newVersion() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "version",
		Short:             "Print the version of this command, and of the schema that it knows",
		Example:           "  spannerstore version",
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	out := addOutput(cmd, formatText)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return out.print(cmd, thisVersion()) }
	return cmd
}
