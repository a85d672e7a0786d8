package cli

import (
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/transfer"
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

// goal has two ways to say what a restore is after.
type goal struct{ doing, from string }

func describeGoal(request restore.Request, file string, backup *transfer.Backup) goal {
	when := request.At.Timestamp().Time().Format(microseconds)
	switch {
	case backup != nil && !backup.Time().IsZero():
		file += ", of " + backup.Time().Format(time.RFC3339)
		fallthrough
	case backup != nil:
		return goal{"Going back to " + file, file}
	case request.Choice == nil:
		return goal{"Going back to " + when, when}
	}
	changes := fmt.Sprintf("the changes between %s and %s", when, request.Choice.Until.Timestamp().Time().Format(microseconds))
	if request.Choice.Until.Timestamp() == request.At.Timestamp() {
		changes = "the changes at " + when
	}
	if managers := request.Choice.Managers; len(managers) > 0 {
		changes += " by " + english.WordSeries(managers, "or")
	}
	return goal{"Undoing " + changes, changes}
}

func (c *restoreCommand) printPlan(s session, selected *objects.Selection, plan *restore.Plan, aim goal) error {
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
	if plan.Writes() == 0 {
		s.PrintErrf("There is nothing to restore from %s.\n", aim.from)
	} else {
		s.PrintErrf("%s: %d to revive, %d to revert and %d to delete.\n", aim.doing, plan.Counts[rules.Revive], plan.Counts[rules.Revert], plan.Counts[rules.Delete])
	}
	if len(plan.Counts) == 0 && len(c.managers) == 0 {
		s.PrintErrln("What a controller wrote is left, unless --manager names it. `spannerstore history --who` shows the managers.")
	}
	if plan.Unnamed > 0 {
		s.PrintErrf("Left out: %s with no manager, such as a deletion. Add --audit-log FILE, or choose by time with --until alone.\n", english.Plural(plan.Unnamed, "change", ""))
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

func countObjects(n int) string { return english.Plural(n, "object", "") }
