package cli

import (
	"fmt"
	"strings"

	"github.com/dustin/go-humanize/english"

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

func summarizePlan(plan *restore.Plan, at revision.Revision, forced bool) string {
	var summary strings.Builder
	when := at.Timestamp().Time().Format(microseconds)
	if plan.Writes() == 0 {
		fmt.Fprintf(&summary, "There is nothing to restore from %s.\n", when)
	} else {
		fmt.Fprintf(&summary, "Going back to %s: %d to revive, %d to revert and %d to delete.\n",
			when, plan.Counts[rules.Revive], plan.Counts[rules.Revert], plan.Counts[rules.Delete])
	}
	if plan.Noted > 0 {
		fmt.Fprintf(&summary, "Read the notes under %d of the steps above.\n", plan.Noted)
	}
	switch skipped := plan.Counts[rules.Leave]; {
	case skipped > 0 && forced:
		summary.WriteString("--force cannot override that.\n")
	case skipped > 0:
		fmt.Fprintf(&summary, "Skipped: %s, each with its reason above. To override a reason, name the object and add --force.\n", countObjects(skipped))
	}
	return summary.String()
}

func countObjects(n int) string { return english.Plural(n, "object", "") }
