package cli

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/transfer"
)

// heartbeatPeriod is longer than the ten seconds between an idle kube-apiserver's renewals of its leases.
const heartbeatPeriod = 15 * time.Second

type dropReport struct {
	transfer.DropPlan
	undo string
}

func (r dropReport) text() string {
	return fmt.Sprintf("Dropped %d objects (%s) under %s, which stays closed. To undo it: %s\n", r.Objects, byteSize(r.Bytes), r.Prefix, r.undo)
}

func newDrop(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drop (--prefix PREFIX | --tenant NAME)",
		Short: "Delete every object of one cluster",
		Long: `Delete every object of one cluster, and nothing of the others in the database.

It refuses a cluster that is being served, which it tells by the leases that
kube-apiserver renews. A suspended tenant is dropped at once. If it is
interrupted, the same command resumes it.

No client is served on the prefix afterwards. "spannerstore restore" undoes the
drop, and "spannerstore open" or an import begins a new cluster there.`,
		Example: `  spannerstore export team-a.db --prefix /team-a
  spannerstore drop --prefix /team-a`,
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	prefix := addRequiredPrefix(cmd)
	addYes(cmd)
	quiet := cmd.Flags().Duration("quiet-for", heartbeatPeriod, "how long the cluster must have gone unwritten")
	return g.runs(cmd, func(s session, _ []string) (report, error) {
		cluster, err := s.inspectWhole(*prefix)
		if err != nil {
			return nil, err
		}
		plan, err := transfer.PlanDrop(s.Context(), cluster)
		if err != nil {
			return nil, err
		}
		question := fmt.Sprintf("Delete all %d objects (%s) under %s in %s?", plan.Objects, byteSize(plan.Bytes), plan.Prefix, s.database.Database())
		if err := s.confirm(question, "deleted"); err != nil {
			return nil, err
		}
		return dropReport{plan, cluster.Record().UndoCommand()}, transfer.Drop(s.Context(), s.database, plan, *quiet, s.progress)
	})
}
