package cli

import (
	"fmt"
	"strings"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/revision"
)

type stepReport struct {
	restore.Step
	Diff string `json:"diff,omitempty"`
	// Skipped marks a write of the plan that was not made.
	Skipped bool `json:"skipped,omitempty"`
}

func (r stepReport) text() string {
	if r.Skipped {
		return fmt.Sprintf("Skipped %s: it, or an object that it depends on, changed after the plan.\n", printable(r.Key))
	}
	lines := []string{fmt.Sprintf("%-6s  %s", r.Action, printable(r.Key))}
	if r.NewUID {
		lines[0] += "  (new UID)"
	}
	if r.Reason != "" {
		lines = append(lines, r.Reason)
	}
	lines = append(lines, r.Notes...)
	for i, line := range lines {
		lines[i] = stored.OneLine(line)
	}
	return strings.Join(lines, "\n        ") + "\n" + r.Diff
}

type restoreReport struct {
	restore.Outcome
	At revision.Revision `json:"at,string"`
	// Undo is the revision just before the first write.
	Undo revision.Revision `json:"undo,string"`
}

func (r restoreReport) text() string {
	return fmt.Sprintf("Revived %d, reverted %d, deleted %d and skipped %d.\n", r.Revived, r.Reverted, r.Deleted, r.Skipped)
}

func (c *restoreCommand) printPlan(s session, selected *objects.Selection, plan *restore.Plan) error {
	open := func(key string, value []byte) *stored.Object {
		if value == nil {
			return nil
		}
		return selected.Open(s.Context(), key, value)
	}
	err := plan.Each(func(write restore.Write) error {
		report := stepReport{Step: write.Step}
		if c.withDiff && write.Action != rules.Leave {
			report.Diff = c.diff(open(write.Key, write.Before), open(write.Key, write.After))
		}
		return s.print(report)
	})
	if err != nil {
		return err
	}
	when := selected.At.Timestamp().Time().Format(microseconds)
	if plan.Writes() == 0 {
		s.PrintErrf("There is nothing to restore from %s.\n", when)
	} else {
		s.PrintErrf("Going back to %s: %d to revive, %d to revert and %d to delete.\n",
			when, plan.Counts[rules.Revive], plan.Counts[rules.Revert], plan.Counts[rules.Delete])
	}
	if plan.Noted > 0 {
		s.PrintErrf("Read the notes under %d of the steps above.\n", plan.Noted)
	}
	switch skipped := plan.Counts[rules.Leave]; {
	case skipped > 0 && c.force:
		s.PrintErrln("--force cannot override that.")
	case skipped > 0:
		s.PrintErrf("Skipped: %s, each with its reason above. To override a reason, name the object and add --force.\n", countObjects(skipped))
	}
	return nil
}

// restoreCommandLine returns the start of a restore that goes back to a revision, on the cluster that cmd is working on.
func restoreCommandLine(cmd *cobra.Command, at revision.Revision) string {
	words := []string{"spannerstore restore --at", fmt.Sprint(int64(at))}
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		if flag.Name == "prefix" || flag.Name == tenantFlag || flag.Name == encryptionFlag || cmd.InheritedFlags().Lookup(flag.Name) != nil {
			words = append(words, "--"+flag.Name+"="+stored.ShellWord(flag.Value.String()))
		}
	})
	return strings.Join(words, " ")
}

func countObjects(n int) string { return english.Plural(n, "object", "") }
