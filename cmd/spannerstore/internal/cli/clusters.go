package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/table"
)

// mostClustersNamed keeps an error to a few lines.
const mostClustersNamed = 20

// inspect refuses a --prefix that is no cluster's, where an empty answer would mislead.
func (s *selector) inspect(cmd *cobra.Command, database *engine.Engine, query objects.Query) (*engine.Inspection, error) {
	ctx := cmd.Context()
	prefix, mayBeAbsent := query.Prefix, s.mayBeAbsent
	switch key := query.Key(); {
	case key == "":
	case !s.wholeCluster:
		// A key says for itself where it is.
		prefix, mayBeAbsent = key[:strings.LastIndex(key, "/")+1], true
	case !strings.HasPrefix(key, prefix):
		return nil, errOutsideCluster(key, prefix)
	}
	cluster, err := database.Inspect(ctx, prefix)
	if err != nil {
		return nil, err
	}
	cluster.OnProgress = historyProgress(cmd.ErrOrStderr())
	if mayBeAbsent {
		return cluster, nil
	}
	exists, err := clusters.Exists(ctx, cluster)
	if err == nil && !exists {
		err = s.explainAbsence(cmd, database, cluster)
	}
	// Under a wrong prefix, a search of the past by resource or namespace would find nothing.
	searchesByName := exists && s.from.given() && (len(query.Args) > 0 || s.namespace != "")
	if err == nil && (s.wholeCluster || searchesByName) {
		err = clusters.CheckServed(ctx, cluster)
	}
	return cluster, err
}

func errOutsideCluster(key, prefix string) error {
	return fmt.Errorf("%s is not under %s; give its cluster's --prefix", printable(key), prefix)
}

// explainAbsence returns nil if the database is empty and the command reads the
// present, or if the prefix had objects in the time that the command looks back over.
func (s *selector) explainAbsence(cmd *cobra.Command, database *engine.Engine, cluster *engine.Inspection) error {
	ctx := cmd.Context()
	all, err := database.Inspect(ctx, string(allClusters))
	if err != nil {
		return err
	}
	others, err := clusters.List(ctx, all)
	if err != nil || len(others) == 0 && !s.from.given() {
		return err
	}
	var prefixes []string
	for _, other := range others {
		prefixes = append(prefixes, printable(other.Prefix))
	}
	absent := noSuchCluster(cluster.Prefix, prefixes)
	// The search downloads the changes of every cluster, which is too slow for a --prefix that was only forgotten.
	if !s.from.given() || len(others) > 0 && !namesCluster(cmd) {
		return absent
	}
	cmd.PrintErrf("Note: %v. Searching the history for an earlier one.\n", absent)
	since := max(s.from.locate(cluster.Now()), cluster.Earliest())
	err = cluster.Changes(ctx, since, table.Prefix(cluster.Prefix).Contains, func(history.Change) error {
		absent = nil
		return nil
	})
	return errors.Join(absent, err)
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
