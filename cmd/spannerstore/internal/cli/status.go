package cli

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/prometheus/common/model"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/status"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
)

type statusReport struct {
	Database      string `json:"database"`
	SchemaVersion int    `json:"schemaVersion"`
	// The retentions are as Spanner spells them.
	VersionRetention string `json:"versionRetention"`
	StreamRetention  string `json:"changeStreamRetention"`
	// Data is nil if the schema is not one that this build can read.
	Data *dataStatus `json:"data,omitempty"`
	// Problems each end with their fix.
	Problems []string `json:"problems"`
}

type dataStatus struct {
	Current moment `json:"current"`
	Floor   moment `json:"floor"`
	status.Contents
}

func (r statusReport) text() string {
	facts := []string{
		"Database:\t" + r.Database,
		fmt.Sprintf("Schema version:\t%d", r.SchemaVersion),
		fmt.Sprintf("Retention:\t%s of versions, %s of changes", r.VersionRetention, r.StreamRetention),
	}
	var usage string
	if r.Data != nil {
		facts = append(facts, r.Data.activity()...)
		facts = append(facts, "Revision:\t"+r.Data.Current.String(), "Floor:\t"+r.Data.Floor.String(),
			fmt.Sprintf("Expiry backlog:\t%d", r.Data.ExpiryBacklog))
		usage = r.Data.usageTable() + r.Data.clusterTable() + r.Data.droppedList()
	}
	verdict := "No problems found."
	if len(r.Problems) > 0 {
		verdict = "Problem: " + strings.Join(r.Problems, "\nProblem: ")
	}
	return columns(facts...) + usage + "\n" + verdict + "\n"
}

func (d *dataStatus) activity() []string {
	writes, undo, exported := "not known, as the change stream did not answer", "no history", "none noted"
	ago := func(then time.Time) string {
		return fmt.Sprintf("%s (%s)", then.Format(time.RFC3339), humanize.RelTime(then, d.Now, "ago", "ago"))
	}
	if d.WritesPerSecond == nil {
		undo = "not known"
	} else {
		writes = fmt.Sprintf("%.1f a second in the last %s; `spannerstore top` shows whose", *d.WritesPerSecond, status.RatePeriod)
	}
	if !d.UndoReachesBackTo.IsZero() {
		// It is rounded up, so that --at takes it.
		undo = ago(d.UndoReachesBackTo.Add(time.Second - 1).Truncate(time.Second))
	}
	if !d.LastExport.IsZero() {
		exported = ago(d.LastExport)
	}
	return []string{"Writes:\t" + writes, "Undo reaches back to:\t" + undo, "Last complete export:\t" + exported}
}

func (d *dataStatus) usageTable() string {
	if len(d.Resources) == 0 && len(d.Clusters) > 0 {
		return ""
	}
	lines := []string{"RESOURCE\tOBJECTS\tSIZE"}
	total := status.Resource{Resource: "all under " + printable(d.Prefix)}
	for _, usage := range d.Resources {
		total.Objects += usage.Objects
		total.Bytes += usage.Bytes
		lines = append(lines, fmt.Sprintf("%s\t%d\t%s", printable(usage.Resource), usage.Objects, byteSize(usage.Bytes)))
	}
	lines = append(lines, fmt.Sprintf("%s\t%d\t%s", total.Resource, total.Objects, byteSize(total.Bytes)))
	if d.Elsewhere > 0 {
		lines = append(lines, fmt.Sprintf("under other prefixes\t%d\t-", d.Elsewhere))
	}
	return "\n" + columns(lines...)
}

func (d *dataStatus) clusterTable() string {
	if len(d.Clusters) == 0 {
		return ""
	}
	lines := []string{"CLUSTER\tOBJECTS\tSIZE\tSTATE"}
	for _, cluster := range d.Clusters {
		lines = append(lines, fmt.Sprintf("%s\t%d\t%s\t%s", printable(cluster.Prefix), cluster.Objects, byteSize(cluster.Bytes), cluster.State))
	}
	return "\n" + columns(lines...)
}

func (d *dataStatus) droppedList() string {
	var shown []string
	for _, prefix := range d.Dropped {
		shown = append(shown, printable(prefix))
	}
	if shown == nil {
		return ""
	}
	return "\nDropped, and closed to clients: " + strings.Join(firstFew(shown, "-o json"), ", ") + "\n"
}

// wrongPrefix returns the problem of a prefix that has no objects while others do, if that is so.
func (d *dataStatus) wrongPrefix() []string {
	if d == nil || len(d.Resources) > 0 || d.Elsewhere == 0 {
		return nil
	}
	var prefixes []string
	for _, cluster := range d.Clusters {
		prefixes = append(prefixes, printable(cluster.Prefix))
	}
	return []string{noSuchCluster(d.Prefix, prefixes).Error()}
}

func newStatus(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the database's state, and what is wrong with it",
		Long: `Show the rate of writes, how far back undo reaches, and the age of the last
complete export. Then the current revision, the compaction floor, the expiry
backlog, the objects by resource and the clusters in the database. If something
is wrong, it prints the fix and exits with 1.

Spanner reads every object to add up the sizes, so do not use it as a probe.`,
		Example: `  spannerstore status
  spannerstore status -o json | jq .data.resources

  # Fail unless "export --at" can go back a day
  spannerstore status --min-retention 24h`,
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	out := addOutput(cmd, formatText)
	prefix := addPrefix(cmd, defaultCluster)
	minRetention := model.Duration(status.ShortestRetention)
	cmd.Flags().Var(&minRetention, "min-retention", "the shortest version retention to accept")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		report, err := g.readStatus(cmd, *prefix, time.Duration(minRetention))
		if err != nil {
			return err
		}
		if cmd.Flags().Changed("prefix") {
			report.Problems = append(report.Problems, report.Data.wrongPrefix()...)
		}
		if err := out.print(cmd, report); err != nil || len(report.Problems) == 0 {
			return err
		}
		return errors.New("the database needs attention")
	}
	return cmd
}

func (g *globals) readStatus(cmd *cobra.Command, prefix keyPrefix, minRetention time.Duration) (report statusReport, err error) {
	name, err := g.databaseName()
	if err != nil {
		return report, err
	}
	ctx := table.AtLowPriority(cmd.Context())
	seen, err := status.ReadSchema(ctx, name)
	if err != nil {
		return report, spannerdb.Explain(name, err)
	}
	report = statusReport{Database: name.String(), SchemaVersion: seen.Schema.Version, VersionRetention: seen.VersionRetention(), StreamRetention: seen.StreamRetention()}
	if seen.SchemaProblem() == nil {
		err = g.withEngine(ctx, func(database *engine.Engine) error {
			found, err := locate(cmd, database, prefix, false)
			if err != nil {
				return err
			}
			contents, err := seen.ReadContents(ctx, database, found.prefix.String())
			report.Data = &dataStatus{momentOf(seen.Revision), momentOf(seen.Floor), contents}
			return err
		})
	}
	report.Problems = seen.Problems(minRetention)
	return report, err
}
