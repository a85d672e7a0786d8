package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/top"
	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// refreshInterval is the pause between two reads of a source that is followed.
	refreshInterval = 2 * time.Second
	// topPeriod is what a report covers by default, and firstScreen what a live view begins with.
	topPeriod, firstScreen = time.Minute, 10 * time.Second
)

type topReport struct{ top.Report }

func (r topReport) text() string {
	return fmt.Sprintf("In %s: ", time.Duration(r.Seconds*float64(time.Second)).Round(time.Second)) + r.Text()
}

type topCommand struct {
	*globals
	objectReader
	out     *output
	prefix  *keyPrefix
	source  sourceFlags
	since   *timeFlag
	options top.Options
	by      []string
	groups  []top.Group
	sort    string
	limit   int
}

func newTop(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Show who is writing, and what that load costs",
		Long: `Show the writes and bytes a second by cluster, resource, namespace, object and
field manager, and what that load costs on Spanner. It marks the writes that
change only a timestamp, and two managers that fight over a field.

In a terminal it is live, until you press q. With --since, with -o json, or in a
pipe, it prints once, by default for the last minute.

With --from-etcd it measures a cluster that has not moved yet, and needs no
database. etcd keeps no times, so to print once it first listens for that long.`,
		Example: `  spannerstore top
  spannerstore top --since 1h --by object --sort bytes --limit 30
  spannerstore top --from-etcd https://127.0.0.1:2379 --since 5m \
    --cacert ca.crt --cert client.crt --key client.key`,
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	c := &topCommand{globals: g, out: addOutput(cmd, formatText), prefix: addPrefix(cmd, allClusters)}
	c.since = addTimeFlag(cmd, "since", "print once, for the writes after this")
	c.source.add(cmd, "read the etcd or kine at these URLs")
	c.addEncryption(cmd)
	cmd.Flags().StringVarP(&c.options.Namespace, "namespace", "n", "", "the namespace")
	cmd.Flags().StringSliceVar(&c.by, "by", nil, "show only these `groups`: cluster or tenant, resource, namespace, object or manager, with commas between")
	cmd.Flags().StringVar(&c.sort, "sort", "writes", "rank by writes, or by bytes")
	cmd.Flags().IntVar(&c.limit, "limit", 10, "how many rows of each group to print once")
	cmd.MarkFlagsMutuallyExclusive("from-etcd", tenantFlag)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := cmp.Or(c.checkFlags(), c.load(cmd.Context())); err != nil {
			return err
		}
		c.options.Keyring = c.keyring
		if cmd.Flags().Changed("from-etcd") {
			return c.runOnEtcd(cmd)
		}
		return g.withEngine(cmd.Context(), func(database *engine.Engine) error { return c.runOnDatabase(cmd, database) })
	}
	return cmd
}

func (c *topCommand) checkFlags() error {
	for _, word := range c.by {
		group := top.Group(strings.TrimSuffix(strings.ToLower(strings.TrimSpace(word)), "s"))
		if group == tenantFlag {
			group = top.Clusters
		}
		if !slices.Contains(top.Groups, group) {
			return fmt.Errorf("--by %q is none of cluster, tenant, resource, namespace, object and manager", word)
		}
		c.groups = append(c.groups, group)
	}
	if c.groups == nil {
		c.groups = top.Groups
	}
	switch c.options.ByBytes = strings.EqualFold(c.sort, "bytes"); {
	case !c.options.ByBytes && !strings.EqualFold(c.sort, "writes"):
		return fmt.Errorf("--sort %q is neither writes nor bytes", c.sort)
	case c.limit < 1:
		return errors.New("--limit must be at least 1")
	default:
		return nil
	}
}

func (c *topCommand) isLive(cmd *cobra.Command) bool {
	return !c.since.given() && c.out.format == formatText && isTerminal(cmd.OutOrStdout())
}

// start returns where the period begins.
func (c *topCommand) start(now time.Time) revision.Revision {
	if c.since.given() {
		return c.since.locate(now)
	}
	return lastRevisionAt(now.Add(-topPeriod))
}

func (c *topCommand) runOnDatabase(cmd *cobra.Command, database *engine.Engine) error {
	ctx := cmd.Context()
	found, err := locate(cmd, database, *c.prefix, true)
	if err != nil {
		return err
	}
	scope, err := database.Inspect(ctx, found.prefix.String())
	if err != nil {
		return err
	}
	if exists, err := clusters.Exists(ctx, scope); err != nil || !exists && found.prefix != allClusters {
		return cmp.Or(err, fmt.Errorf("there are no objects under %s; `spannerstore status` lists the clusters", found.prefix))
	}
	for _, record := range scope.Reserved() {
		if !record.Tenant {
			c.options.Prefixes = append(c.options.Prefixes, record.Prefix)
		}
	}
	source := &top.Database{Engine: database, Prefix: scope.Prefix, Since: c.start, OnProgress: historyProgress(cmd.ErrOrStderr())}
	tally := top.NewTally(c.options)
	if c.isLive(cmd) {
		source.Since = func(now time.Time) revision.Revision { return lastRevisionAt(now.Add(-firstScreen)) }
		source.OnProgress = func(_, _ time.Duration) {}
		return showLive(cmd, tally, source, c.groups)
	}
	if err := tally.Measure(ctx, source); err != nil {
		return adviseEarliest(cmd, nil, err)
	}
	return c.out.print(cmd, topReport{tally.Report(c.groups, c.limit)})
}

func (c *topCommand) runOnEtcd(cmd *cobra.Command) error {
	ctx := cmd.Context()
	config, err := c.source.config(*c.prefix)
	if err != nil {
		return err
	}
	etcd, err := etcdsource.Open(ctx, config)
	if err != nil {
		return err
	}
	defer etcd.Close()
	if c.options.InEtcd = true; *c.prefix != allClusters {
		c.options.Prefixes = []string{c.prefix.String()}
	}
	source, tally := &top.Etcd{Reader: etcd, Prefix: c.prefix.String()}, top.NewTally(c.options)
	if c.isLive(cmd) {
		return showLive(cmd, tally, source, c.groups)
	}
	period := topPeriod
	if c.since.given() {
		period, err = parseAgo(strings.TrimSpace(c.since.text))
	}
	if err != nil || period <= 0 {
		return errors.New("etcd keeps no times, so say how long to listen, as in --since 5m")
	}
	cmd.PrintErrf("Listening for %s, as etcd keeps no times. Ctrl-C prints what has been measured so far.\n", period)
	if err := listen(ctx, tally, source, etcd.Seen().Add(period)); err != nil && ctx.Err() == nil {
		return err
	}
	return c.out.print(cmd, topReport{tally.Report(c.groups, c.limit)})
}

func listen(ctx context.Context, tally *top.Tally, source top.Source, until time.Time) error {
	for last := false; !last; {
		left := time.Until(until)
		last = left <= refreshInterval
		pause.For(ctx, min(left, refreshInterval))
		if err := tally.Measure(ctx, source); err != nil {
			return err
		}
	}
	return nil
}
