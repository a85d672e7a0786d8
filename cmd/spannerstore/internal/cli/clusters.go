package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/table"
)

// mostClustersNamed keeps an error to a few lines.
const mostClustersNamed = 20

// inspect refuses a --prefix that is no cluster's, where an empty answer would mislead.
func (s *selector) inspect(cmd *cobra.Command, database *engine.Engine, args []string) (*engine.Inspection, error) {
	ctx := cmd.Context()
	prefix, anyKey := s.prefix.String(), len(args) > 0 && isKey(args[0]) && !s.keysInPrefix
	if anyKey {
		prefix = args[0][:strings.LastIndex(args[0], "/")+1]
	}
	cluster, err := database.Inspect(ctx, prefix)
	if err != nil {
		return nil, err
	}
	cluster.OnProgress = historyProgress(cmd.ErrOrStderr())
	if anyKey {
		return cluster, nil
	}
	if exists, err := cluster.Exists(ctx); err != nil {
		return nil, err
	} else if !exists {
		return cluster, s.explainAbsence(cmd, database, cluster)
	}
	if s.from.given() && (len(args) > 0 || s.namespace != "") {
		return cluster, cluster.CheckServed(ctx)
	}
	return cluster, nil
}

// explainAbsence returns nil if the database is empty and the command reads the
// present, or if the prefix had objects in the time that the command looks back over.
func (s *selector) explainAbsence(cmd *cobra.Command, database *engine.Engine, cluster *engine.Inspection) error {
	ctx := cmd.Context()
	others, err := clusterPrefixes(ctx, database)
	if err != nil || len(others) == 0 && !s.from.given() {
		return err
	}
	absent := noSuchCluster(cluster.Prefix, others)
	// The search downloads the changes of every cluster.
	if !s.from.given() || len(others) > 0 && !namesCluster(cmd) {
		return absent
	}
	cmd.PrintErrf("Note: %v. Searching the history for an earlier one.\n", absent)
	since := cluster.NotBeforeOrigin(s.from.locate(cluster.Now()))
	err = cluster.Changes(ctx, since, table.Prefix(cluster.Prefix).Contains, func(history.Change) error {
		absent = nil
		return nil
	})
	return errors.Join(absent, err)
}

func clusterPrefixes(ctx context.Context, database *engine.Engine) (prefixes []string, err error) {
	all, err := database.Inspect(ctx, string(allClusters))
	if err != nil {
		return nil, err
	}
	clusters, err := all.Clusters(ctx)
	for _, cluster := range clusters {
		prefixes = append(prefixes, printable(cluster.Prefix))
	}
	return prefixes, err
}

func noSuchCluster(prefix string, others []string) error {
	if len(others) == 0 {
		return fmt.Errorf("there are no objects under %s, nor under any other prefix", prefix)
	}
	return fmt.Errorf("there are no objects under %s, but there are under %s: name one with --prefix",
		prefix, strings.Join(firstFew(others, "`spannerstore status`"), ", "))
}

// firstFew cuts a list of prefixes short, and says what lists the rest.
func firstFew(prefixes []string, lister string) []string {
	more := len(prefixes) - mostClustersNamed
	if more <= 0 {
		return prefixes
	}
	return append(prefixes[:mostClustersNamed:mostClustersNamed], english.Plural(more, "more prefix", "more prefixes")+" that "+lister+" lists")
}
