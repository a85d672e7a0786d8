package cli

import (
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/revision"
)

type actionReport struct {
	moment
	Summary string `json:"summary"`
	incident.Author
	Undo []string `json:"undo"`
}

func (r actionReport) text() string {
	return fmt.Sprintf("%s  %s%s\n    undo: %s\n", r.Time.Format(time.RFC3339), r.Summary, byLine(r.Author), strings.Join(r.Undo, "\n    undo: "))
}

// byLine escapes what a client chose to call itself.
func byLine(author incident.Author) string {
	if author.String() == "" {
		return ""
	}
	return "  by " + stored.OneLine(author.String())
}

func (c *historyCommand) printSummary(cmd *cobra.Command, summary *incident.Summary, since revision.Revision) error {
	shown, anonymous := 0, false
	for _, action := range summary.Actions {
		if !c.filter.passesAction(action) {
			continue
		}
		shown++
		anonymous = anonymous || action.Author.String() == ""
		undo := action.Undo(func(at revision.Revision) string { return restoreCommandLine(cmd, at) })
		if err := c.out.print(cmd, actionReport{momentOf(action.First), action.String(), action.Author, undo}); err != nil {
			return err
		}
	}
	cmd.PrintErrf("%s since %s, and %s by the cluster itself.\n",
		english.Plural(shown, "action", ""), since.Timestamp().Time().Format(time.RFC3339), english.Plural(summary.Routine, "routine change", ""))
	if shown > 0 {
		cmd.PrintErrln("A restore also undoes later changes in its scope, so read its plan.")
	}
	if anonymous && len(c.auditFiles) == 0 {
		cmd.PrintErrln("Deletions and encrypted values do not say who made them. --audit-log FILE does.")
	}
	return nil
}
