package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	defaultSince = "1h"
	// externalWrite is the type of a change made with SQL.
	externalWrite watch.EventType = "SQL"
	// microseconds is all of a commit's time, so that --at with it includes the commit.
	microseconds = "2006-01-02T15:04:05.000000Z07:00"
)

type historyReport struct {
	changeReport
	incident.Author
	Diff string `json:"diff,omitempty"`
}

func (r historyReport) text() string {
	return fmt.Sprintf("%s  %d  %-8s  %s%s\n%s", r.Time.Format(microseconds), r.Revision, r.Type, printable(r.Key), byLine(r.Author), r.Diff)
}

type historyCommand struct {
	*selector
	out          *output
	until        *timeFlag
	filter       *changeFilter
	auditFiles   []string
	summary, who bool
}

func newHistory(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history [RESOURCE [NAME] | /KEY]",
		Short: "Print past changes, oldest first",
		Long: `Print the changes to an object, a resource, a namespace or the cluster, oldest
first. With -o json each comes with its object. With --summary there is one line
for each thing that a person or a tool did, and the command that undoes it.

It reaches back as far as the change stream does, a day by default, and covers
deleted objects. A key that ends in a slash stands for all the keys under it.
The values of a Secret are hidden in a diff, and in JSON unless it is named.`,
		Example: `  spannerstore history cm settings -n shop --since 2h --diff

  # What happened here?
  spannerstore history -n shop --since 20m --summary

  # Who deleted something?
  spannerstore history --type deleted --audit-log '/var/log/kubernetes/audit*'`,
		Args: takes(0, 2),
	}
	c := &historyCommand{selector: addListSelector(cmd, g), out: addOutput(cmd, formatText), filter: addChangeFilter(cmd)}
	c.objects = addObjectReader(cmd, "show what each change did to the object")
	c.from = addTimeFlag(cmd, "since", "show the changes after this, "+defaultSince+" by default")
	cobra.CheckErr(c.from.Set(defaultSince))
	c.until = addTimeFlag(cmd, "until", "show the changes up to this")
	cmd.Flags().BoolVar(&c.summary, "summary", false, "show what people and tools did, with the consequences folded in")
	cmd.Flags().BoolVar(&c.who, "who", false, "show the field manager of each change")
	cmd.Flags().StringArrayVar(&c.auditFiles, "audit-log", nil, "an apiserver's audit `file`, or a quoted pattern for several, to show users from; can be repeated")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if c.summary && c.objects.withDiff {
			return errors.New("a summary has no diffs; find the object with --summary, and then name it with --diff")
		}
		if len(c.auditFiles) > 0 && len(args) > 0 && looksLikeFile(args[0]) {
			return fmt.Errorf("%s is a file; put a pattern for --audit-log in quotes, or repeat the flag", printable(args[0]))
		}
		if err := c.objects.load(cmd.Context()); err != nil {
			return err
		}
		return c.withTarget(cmd, args, func(cluster *engine.Inspection, named target) error {
			if err := c.checkPrefix(cmd.Context(), cluster, named); err != nil {
				return err
			}
			return c.run(cmd, cluster.Past, named)
		})
	}
	return cmd
}

// checkPrefix matters to the flags that go by a key's resource and namespace.
func (c *historyCommand) checkPrefix(ctx context.Context, cluster *engine.Inspection, named target) error {
	switch {
	case !c.summary && len(c.auditFiles) == 0 && c.objects.keyring == nil:
		return nil
	case named.key == "":
		return cluster.CheckServed(ctx)
	case !strings.HasPrefix(named.key, c.prefix.String()):
		return fmt.Errorf("%s is not under %s; give its cluster's --prefix", printable(named.key), c.prefix)
	}
	return nil
}

var errReachedEnd = errors.New("the period has ended")

func (c *historyCommand) run(cmd *cobra.Command, past *history.Past, named target) error {
	since, until := past.NotBeforeOrigin(c.from.locate(past.Now())), revision.Revision(math.MaxInt64)
	if c.until.given() {
		until = c.until.locate(past.Now())
	}
	if until < since {
		return fmt.Errorf("--until is before %s, where this history begins; give an earlier --since", since.Timestamp().Time().Format(time.RFC3339))
	}
	audit, err := readAuditLogs(cmd, c.auditFiles, since.Timestamp().Time())
	if err != nil {
		return err
	}
	showSecrets := c.objects.showSecrets || c.oneObject(named) != nil
	summary, found := incident.NewSummary(), false
	err = past.Changes(cmd.Context(), since, c.selection(named).contains, func(change history.Change) error {
		if change.Revision > until {
			return errReachedEnd
		}
		opened := c.open(cmd.Context(), change)
		var author incident.Author
		if c.summary || c.who || audit != nil || len(c.filter.managers) > 0 {
			author = incident.AuthorOf(opened, audit)
		}
		if c.summary {
			summary.Add(opened, author)
			return nil
		}
		report := c.describe(change, opened, author, showSecrets)
		if !c.filter.passesChange(report.Type, author) {
			return nil
		}
		found = true
		return c.out.print(cmd, report)
	})
	switch {
	case err != nil && !errors.Is(err, errReachedEnd):
		return err
	case c.summary:
		return c.printSummary(cmd, summary, since)
	case !found:
		cmd.PrintErrf("There are no such changes since %s.\n", since.Timestamp().Time().Format(time.RFC3339))
	}
	return nil
}

func (c *historyCommand) open(ctx context.Context, change history.Change) incident.Change {
	// A key can be given that is under another prefix.
	opened := incident.Change{Location: stored.Locate(strings.TrimPrefix(change.Key, c.prefix.String())), Revision: change.Revision}
	if !change.External && change.Kind != table.Created {
		opened.Before = c.objects.keyring.Open(ctx, opened.Resource, change.Key, change.Previous)
	}
	if !change.External && change.Kind != table.Deleted {
		opened.After = c.objects.keyring.Open(ctx, opened.Resource, change.Key, change.Value)
	}
	return opened
}

func (c *historyCommand) describe(change history.Change, opened incident.Change, author incident.Author, showSecrets bool) historyReport {
	if change.External {
		return historyReport{changeReport: changeReport{Type: externalWrite, Key: change.Key, moment: momentOf(change.Revision)}}
	}
	return historyReport{describeChange(change.Change, c.out.format, showSecrets), author, c.objects.diff(opened.Before, opened.After)}
}
