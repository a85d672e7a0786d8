package cli

import (
	"fmt"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/internal/revision"
)

type stepReport struct {
	restore.Step
	Skipped bool `json:"skipped,omitempty"`
}

func (r stepReport) text() string {
	switch {
	case r.Skipped:
		return fmt.Sprintf("Skipped %s, which changed after the plan.\n", printable(r.Key))
	case r.NewUID:
		return fmt.Sprintf("%s  %s  (new UID)\n", r.Action, printable(r.Key))
	default:
		return fmt.Sprintf("%s  %s\n", r.Action, printable(r.Key))
	}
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

func summarizePlan(plan *restore.Plan, at revision.Revision) string {
	var summary strings.Builder
	when := at.Timestamp().Time().Format(microseconds)
	if len(plan.Counts) == 0 {
		fmt.Fprintf(&summary, "There is nothing to restore from %s.\n", when)
	} else {
		fmt.Fprintf(&summary, "Going back to %s: %d to revive, %d to revert and %d to delete.\n",
			when, plan.Counts[restore.Revive], plan.Counts[restore.Revert], plan.Counts[restore.Delete])
	}
	for _, note := range []struct {
		restore.Finding
		what, advice string
	}{
		{plan.Newer, "Newer, and left alone", "--prune deletes what is newer."},
		{plan.Unknown, "Changed with SQL, and left alone", "Such a change can be undone only within version retention."},
		{plan.Replaced, "Replaced or scheduled since, and left alone", "A pod cannot change its node; to get the old one back, delete the new one first."},
		{plan.Emptying, "Being deleted now", "Its controller may take more; run this again a few seconds after it ends."},
		{plan.Terminating, "Already being deleted then", "The deletion will go on; choose an earlier --at."},
		{plan.Ownerless, "Without an owner", "The garbage collector will delete such an object; restore its owner with it."},
		{plan.Opaque, "Encrypted or unreadable", "If a deleted object owned one, stop kube-controller-manager and use --keep-uids, or it may be deleted again."},
	} {
		if note.Count > 0 {
			fmt.Fprintf(&summary, "%s: %s, such as %s. %s\n", note.what, countObjects(note.Count), printable(note.First), note.advice)
		}
	}
	return summary.String()
}

func countObjects(n int) string { return english.Plural(n, "object", "") }
