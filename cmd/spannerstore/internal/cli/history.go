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
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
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
	// Undo has one command, or none if NoUndo says why.
	Undo   []string `json:"undo"`
	NoUndo string   `json:"noUndo,omitempty"`
	// Skips counts the objects that the command leaves.
	Skips int `json:"skips,omitempty"`
}

func (r actionReport) text() string {
	advice := "undo: " + strings.Join(r.Undo, "")
	if r.Skips > 0 {
		advice += fmt.Sprintf("\n    (It skips %s, and its plan says why.)", countObjects(r.Skips))
	}
	if r.NoUndo != "" {
		advice = "(" + stored.OneLine(r.NoUndo) + ")"
	}
	return fmt.Sprintf("%s  %s%s\n    %s\n", seconds(r.Revision), r.Summary, byLine(r.Author), advice)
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
	out     *output
	until   *timeFlag
	search  incident.Search
	audit   auditFiles
	summary bool
}

func newHistory(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history [RESOURCE [NAME] | /KEY]",
		Short: "Print past changes, oldest first",
		Long: `Print the changes to an object, a resource, a namespace or the cluster, oldest
first. With -o json each comes with its object. With --summary there is one line
for each thing that a person or a tool did, and the command that undoes it alone.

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
	c.audit.add(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if c.summary && c.withDiff {
			return errors.New("a summary has no diffs; find the object with --summary, and then name it with --diff")
		}
		if err := cmp.Or(c.audit.check(args), c.search.Validate(), c.load(cmd.Context())); err != nil {
			return err
		}
		// These need each key's resource and namespace, which only the right prefix gives.
		c.wholeCluster = c.summary || len(c.audit) > 0 || c.keyring != nil
		return c.withSelection(cmd, args, func(selected *objects.Selection) error { return c.run(cmd, selected) })
	}
	return cmd
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

func (c *historyCommand) run(cmd *cobra.Command, selected *objects.Selection) (err error) {
	since := selected.Since()
	c.search.Until = math.MaxInt64
	if c.until.given() {
		c.search.Until = c.until.locate(selected.Cluster.Now())
	}
	if c.search.Until < since {
		return fmt.Errorf("--until is before %s, where this history begins; give an earlier --since", seconds(since))
	}
	if c.search.Audit, err = c.audit.read(cmd, since); err != nil {
		return err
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
	ctx, opener := cmd.Context(), incident.Opener{Prefix: selected.Prefix, Keyring: selected.Keyring}
	journal, err := incident.ReadJournal(ctx, selected.Cluster, incident.Reading{
		Opener: opener, After: selected.Since(), Namespace: c.namespace, Selects: selected.Contains, Audit: c.search.Audit,
	})
	if err != nil {
		return err
	}
	defer journal.Close()
	catalog, err := selected.Catalog(ctx)
	if err != nil {
		return err
	}
	adviser := restore.Adviser{Cluster: selected.Cluster, Journal: journal, Catalog: catalog, Opener: opener, Flags: clusterFlags(cmd, auditFlag)}
	actions, anonymous := c.search.Actions(journal.Summary), false
	for _, action := range actions {
		anonymous = anonymous || action.Author.String() == ""
		advice, err := adviser.Undo(ctx, action)
		if err != nil {
			return err
		}
		line := actionReport{momentOf(action.First), action.String(), action.Author, []string{}, advice.WhyNot, advice.Skips}
		if advice.Command != "" {
			line.Undo = append(line.Undo, advice.Command)
		}
		if err := c.out.print(cmd, line); err != nil {
			return err
		}
	}
	cmd.PrintErrf("%s since %s, and %s by controllers. `spannerstore top` shows who writes most.\n",
		english.Plural(len(actions), "action", ""), seconds(selected.Since()), english.Plural(journal.Routine, "routine change", ""))
	if anonymous && c.search.Audit == nil {
		cmd.PrintErrln("Deletions and encrypted values do not say who made them. --audit-log FILE does.")
	}
	return nil
}
