package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/common/model"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
)

// backlogLimit is the most expired objects that status counts.
const backlogLimit = 10000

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
	Current   moment          `json:"current"`
	Floor     moment          `json:"floor"`
	Prefix    string          `json:"prefix"`
	Resources []resourceUsage `json:"resources"`
	// Elsewhere counts the objects under other prefixes.
	Elsewhere     int64          `json:"objectsUnderOtherPrefixes"`
	ExpiryBacklog int            `json:"expiryBacklog"`
	Clusters      []clusterUsage `json:"clusters"`
	// Dropped are the prefixes that stay closed until a command opens them.
	Dropped []string `json:"dropped,omitempty"`
}

type clusterUsage struct {
	Prefix  string `json:"prefix"`
	Objects int64  `json:"objects"`
	Bytes   int64  `json:"bytes"`
	// State is vacant for keys that belong to no cluster.
	State engine.State `json:"state"`
}

type resourceUsage struct {
	Resource string `json:"resource"`
	Objects  int64  `json:"objects"`
	Bytes    int64  `json:"bytes"`
}

func (r statusReport) text() string {
	facts := []string{
		"Database:\t" + r.Database,
		fmt.Sprintf("Schema version:\t%d", r.SchemaVersion),
		fmt.Sprintf("Retention:\t%s of versions, %s of changes", r.VersionRetention, r.StreamRetention),
	}
	var usage string
	if r.Data != nil {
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

func (d *dataStatus) usageTable() string {
	if len(d.Resources) == 0 && len(d.Clusters) > 0 {
		return ""
	}
	lines := []string{"RESOURCE\tOBJECTS\tSIZE"}
	total := resourceUsage{Resource: "all under " + printable(d.Prefix)}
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
		Long: `Show the schema version, the current revision, the compaction floor, the objects
by resource, the clusters in the database and the expiry backlog. If something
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
	minRetention := model.Duration(shortestRetention)
	cmd.Flags().Var(&minRetention, "min-retention", "the shortest version retention to accept")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		name, err := g.databaseName()
		if err != nil {
			return err
		}
		status, err := readStatus(cmd, name, *prefix, time.Duration(minRetention))
		if err != nil {
			return err
		}
		if cmd.Flags().Changed("prefix") {
			status.Problems = append(status.Problems, status.Data.wrongPrefix()...)
		}
		if err := out.print(cmd, status); err != nil || len(status.Problems) == 0 {
			return err
		}
		return errors.New("the database needs attention")
	}
	return cmd
}

func readStatus(cmd *cobra.Command, name spannerdb.Name, prefix keyPrefix, minRetention time.Duration) (statusReport, error) {
	ctx := table.AtLowPriority(cmd.Context())
	client, err := spannerdb.Dial(ctx, name)
	if err != nil {
		return statusReport{}, err
	}
	defer client.Close()
	quick, cancel := context.WithTimeout(ctx, spannerdb.StartTimeout)
	defer cancel()
	seen := observations{database: name}
	if seen.schema, err = schema.Inspect(quick, client.Spanner); err != nil {
		return statusReport{}, spannerdb.Explain(name, err)
	}
	status := statusReport{
		Database: name.String(), SchemaVersion: seen.schema.Version,
		VersionRetention: seen.versionRetention(), StreamRetention: seen.streamRetention(),
	}
	if seen.schema.Problem(name.String()) == nil {
		database, err := engine.Open(ctx, name)
		if err != nil {
			return statusReport{}, err
		}
		defer database.Close()
		found, err := locate(cmd, database, prefix, false)
		if err != nil {
			return statusReport{}, err
		}
		all, err := database.Inspect(ctx, string(allClusters))
		if err != nil {
			return statusReport{}, err
		}
		seen.heads, seen.records = all.Heads, all.Records()
		// The index holds hints, which can be a little early.
		if _, err := client.ExpiringBetween(ctx, 0, seen.heads.ReadAt, backlogLimit, func(row table.Row) error {
			seen.expiring = append(seen.expiring, row)
			return nil
		}); err != nil {
			return statusReport{}, err
		}
		status.Data = &dataStatus{
			Current: momentOf(seen.heads.Revision), Floor: momentOf(seen.heads.Floor),
			Prefix: found.prefix.String(), Resources: []resourceUsage{}, Clusters: []clusterUsage{}, ExpiryBacklog: seen.expiredBefore(seen.heads.ReadAt),
		}
		if err := status.Data.countObjects(ctx, all); err != nil {
			return statusReport{}, err
		}
	}
	status.Problems = seen.problems(minRetention)
	return status, nil
}

func (d *dataStatus) countObjects(ctx context.Context, all *engine.Inspection) error {
	clusters, err := all.Clusters(ctx)
	if err != nil {
		return err
	}
	for _, cluster := range clusters {
		usage := clusterUsage{Prefix: cluster.Prefix, State: engine.State(cluster.Shown())}
		if usage.Objects, usage.Bytes, err = all.Measure(ctx, table.Prefix(cluster.Prefix)); err != nil {
			return err
		}
		d.addCluster(usage)
	}
	for _, record := range all.Records() {
		if record.State == engine.Dropped && record.Grant != engine.Removed {
			d.Dropped = append(d.Dropped, record.Prefix)
		}
	}
	resources, err := storedResources(ctx, all.Present, d.Prefix)
	if err != nil {
		return err
	}
	for _, resource := range resources {
		usage := resourceUsage{Resource: resource.Name}
		if usage.Objects, usage.Bytes, err = all.Measure(ctx, resource.keys); err != nil {
			return err
		}
		d.Resources = append(d.Resources, usage)
		d.Elsewhere -= usage.Objects
	}
	return nil
}

// addCluster takes clusters in order, and counts each object in the narrowest that holds it.
func (d *dataStatus) addCluster(usage clusterUsage) {
	d.Elsewhere += usage.Objects
	for i, outer := range slices.Backward(d.Clusters) {
		if strings.HasPrefix(usage.Prefix, outer.Prefix) {
			d.Clusters[i].Objects -= usage.Objects
			d.Clusters[i].Bytes -= usage.Bytes
			d.Elsewhere -= usage.Objects
			break
		}
	}
	d.Clusters = append(d.Clusters, usage)
}
