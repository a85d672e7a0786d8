package cli

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"strings"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	defaultSince = "1h"
	// externalWrite is the type of a change made with SQL.
	externalWrite watch.EventType = "SQL"
)

type historyReport struct {
	changeReport
	incident.Author
	Diff string `json:"diff,omitempty"`
}

func (r historyReport) text() string {
	return fmt.Sprintf("%s  %d  %-8s  %s%s\n%s", r.Time.Format(microseconds), r.Revision, r.Type, printable(r.Key), byLine(r.Author), r.Diff)
}

type actionReport struct {
	moment
	Summary string `json:"summary"`
	incident.Author
	Undo []string `json:"undo"`
}

func (r actionReport) text() string {
	return fmt.Sprintf("%s  %s%s\n    undo: %s\n", seconds(r.Revision), r.Summary, byLine(r.Author), strings.Join(r.Undo, "\n    undo: "))
}

// byLine escapes what a client chose to call itself.
func byLine(author incident.Author) string {
	if author.String() == "" {
		return ""
	}
	return "  by " + stored.OneLine(author.String())
}

type historyCommand struct {
	*selector
	out        *output
	until      *timeFlag
	search     incident.Search
	auditFiles []string
	summary    bool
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
	c := &historyCommand{selector: addListSelector(cmd, g), out: addOutput(cmd, formatText)}
	c.addDiff(cmd, "show what each change did to the object")
	c.from = addTimeFlag(cmd, "since", "show the changes after this, "+defaultSince+" by default")
	cobra.CheckErr(c.from.Set(defaultSince))
	c.until = addTimeFlag(cmd, "until", "show the changes up to this")
	cmd.Flags().BoolVar(&c.summary, "summary", false, "show what people and tools did, with the consequences folded in")
	cmd.Flags().BoolVar(&c.search.Who, "who", false, "show the field manager of each change")
	cmd.Flags().StringSliceVar(&c.search.Types, "type", nil, "show only these `types` of change: added, modified, deleted or sql, with commas between")
	cmd.Flags().StringSliceVar(&c.search.Managers, "manager", nil, "show only the changes by these field managers; kubectl includes kubectl-patch and the like")
	cmd.Flags().StringArrayVar(&c.auditFiles, "audit-log", nil, "an apiserver's audit `file`, or a quoted pattern for several, to show users from; can be repeated")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		switch {
		case c.summary && c.withDiff:
			return errors.New("a summary has no diffs; find the object with --summary, and then name it with --diff")
		case len(c.auditFiles) > 0 && len(args) > 0 && isFile(args[0]):
			// The shell has expanded the pattern, and the second file would pass for a key.
			return fmt.Errorf("%s is a file; put a pattern for --audit-log in quotes, or repeat the flag", printable(args[0]))
		}
		if err := cmp.Or(c.search.Validate(), c.load(cmd.Context())); err != nil {
			return err
		}
		// These need each key's resource and namespace, which only the right prefix gives.
		c.wholeCluster = c.summary || len(c.auditFiles) > 0 || c.keyring != nil
		return c.withSelection(cmd, args, func(selected *objects.Selection) error { return c.run(cmd, selected) })
	}
	return cmd
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

func (c *historyCommand) run(cmd *cobra.Command, selected *objects.Selection) error {
	since := selected.Since()
	c.search.Until = math.MaxInt64
	if c.until.given() {
		c.search.Until = c.until.locate(selected.Cluster.Now())
	}
	if c.search.Until < since {
		return fmt.Errorf("--until is before %s, where this history begins; give an earlier --since", seconds(since))
	}
	if len(c.auditFiles) > 0 {
		c.search.Audit = incident.NewAuditLog(since.Timestamp().Time())
		if err := c.search.Audit.ReadFiles(c.auditFiles, cmd.ErrOrStderr()); err != nil {
			return err
		}
	}
	if c.summary {
		return c.printSummary(cmd, selected)
	}
	return c.printChanges(cmd, selected)
}

func (c *historyCommand) printChanges(cmd *cobra.Command, selected *objects.Selection) error {
	showSecrets := c.showSecrets || selected.One != nil
	err := c.search.Changes(cmd.Context(), selected, func(raw history.Change, change incident.Change, author incident.Author) error {
		if raw.External {
			return c.out.print(cmd, historyReport{changeReport: changeReport{Type: externalWrite, Key: raw.Key, moment: momentOf(raw.Revision)}})
		}
		return c.out.print(cmd, historyReport{describeChange(raw.Change, c.out.format, showSecrets), author, c.diff(change.Before, change.After)})
	})
	if err == nil && c.out.printed == 0 {
		cmd.PrintErrf("There are no such changes since %s.\n", seconds(selected.Since()))
	}
	return err
}

func (c *historyCommand) printSummary(cmd *cobra.Command, selected *objects.Selection) error {
	summary, err := c.search.Summary(cmd.Context(), selected)
	if err != nil {
		return err
	}
	anonymous := false
	for _, action := range summary.Actions {
		anonymous = anonymous || action.Author.String() == ""
		undo := action.Undo(func(at revision.Revision) string { return restoreCommandLine(cmd, at) })
		if err := c.out.print(cmd, actionReport{momentOf(action.First), action.String(), action.Author, undo}); err != nil {
			return err
		}
	}
	cmd.PrintErrf("%s since %s, and %s by the cluster itself.\n",
		english.Plural(len(summary.Actions), "action", ""), seconds(selected.Since()), english.Plural(summary.Routine, "routine change", ""))
	if len(summary.Actions) > 0 {
		cmd.PrintErrln("A restore also undoes later changes in its scope, so read its plan.")
	}
	if anonymous && c.search.Audit == nil {
		cmd.PrintErrln("Deletions and encrypted values do not say who made them. --audit-log FILE does.")
	}
	return nil
}
