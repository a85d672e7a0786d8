package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/prometheus/common/model"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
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
}

type clusterUsage struct {
	Prefix  string `json:"prefix"`
	Objects int64  `json:"objects"`
	Bytes   int64  `json:"bytes"`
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
		usage = "\n" + r.Data.usageTable() + r.Data.clusterTable()
	}
	verdict := "No problems found."
	if len(r.Problems) > 0 {
		verdict = "Problem: " + strings.Join(r.Problems, "\nProblem: ")
	}
	return columns(facts...) + usage + "\n" + verdict + "\n"
}

func (d *dataStatus) usageTable() string {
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
	return columns(lines...)
}

func (d *dataStatus) clusterTable() string {
	if len(d.Clusters) == 0 {
		return ""
	}
	lines := []string{"CLUSTER\tOBJECTS\tSIZE"}
	for _, cluster := range d.Clusters {
		lines = append(lines, fmt.Sprintf("%s\t%d\t%s", printable(cluster.Prefix), cluster.Objects, byteSize(cluster.Bytes)))
	}
	return "\n" + columns(lines...)
}

// wrongPrefix returns the problem of a prefix that has no objects while others do, or "".
func (d *dataStatus) wrongPrefix() string {
	if len(d.Resources) > 0 || len(d.Clusters) == 0 {
		return ""
	}
	var prefixes []string
	for _, cluster := range d.Clusters {
		prefixes = append(prefixes, printable(cluster.Prefix))
	}
	return fmt.Sprintf("there are no objects under %s, but there are under %s: name one with --prefix", d.Prefix, strings.Join(prefixes, ", "))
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
		status, err := readStatus(table.AtLowPriority(cmd.Context()), name, prefix.String(), time.Duration(minRetention))
		if err != nil {
			return err
		}
		if err := out.print(cmd, status); err != nil || len(status.Problems) == 0 {
			return err
		}
		return errors.New("the database needs attention")
	}
	return cmd
}

func readStatus(ctx context.Context, name spannerdb.Name, prefix string, minRetention time.Duration) (statusReport, error) {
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
		store := newStore(client, name)
		defer store.Close()
		if seen.heads, err = store.Heads(ctx); err != nil {
			return statusReport{}, err
		}
		// The index holds hints, which can be a little early.
		if seen.expiring, _, err = client.ExpiringBetween(ctx, 0, seen.heads.ReadAt, backlogLimit); err != nil {
			return statusReport{}, err
		}
		status.Data = &dataStatus{
			Current: momentOf(seen.heads.Revision), Floor: momentOf(seen.heads.Floor),
			Prefix: prefix, Resources: []resourceUsage{}, Clusters: []clusterUsage{}, ExpiryBacklog: seen.expiredBefore(seen.heads.ReadAt),
		}
		if err := status.Data.countObjects(ctx, client, store); err != nil {
			return statusReport{}, err
		}
	}
	status.Problems = seen.problems(minRetention)
	if status.Data != nil && status.Data.wrongPrefix() != "" {
		status.Problems = append(status.Problems, status.Data.wrongPrefix())
	}
	return status, nil
}

func (d *dataStatus) countObjects(ctx context.Context, client *spannerdb.Client, store *kv.Store) error {
	database, err := store.Latest(ctx)
	if err != nil {
		return err
	}
	resources, err := storedResources(ctx, database, d.Prefix)
	if err != nil {
		return err
	}
	clusters, err := transfer.Clusters(ctx, store, database)
	if err != nil {
		return err
	}
	for _, cluster := range clusters {
		usage := clusterUsage{Prefix: cluster.Prefix}
		for _, keys := range cluster.Keys {
			objects, bytes, err := measureKeys(ctx, client, database, keys)
			if err != nil {
				return err
			}
			usage.Objects, usage.Bytes = usage.Objects+objects, usage.Bytes+bytes
		}
		d.Clusters = append(d.Clusters, usage)
		d.Elsewhere += usage.Objects
	}
	for _, resource := range resources {
		usage := resourceUsage{Resource: resource.Name}
		if usage.Objects, usage.Bytes, err = measureKeys(ctx, client, database, resource.keys); err != nil {
			return err
		}
		d.Resources = append(d.Resources, usage)
		d.Elsewhere -= usage.Objects
	}
	return nil
}

func measureKeys(ctx context.Context, client *spannerdb.Client, database *kv.Snapshot, keys table.Range) (objects, bytes int64, err error) {
	if objects, err = database.Count(ctx, keys); err != nil {
		return 0, 0, err
	}
	bytes, err = client.Size(ctx, keys)
	return objects, bytes, err
}
