package cli

import (
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

// undoDrop is restore for a cluster that has been dropped.
func (c *restoreCommand) undoDrop(s session, cluster *engine.Inspection) (report, error) {
	cluster.OnProgress = historyProgress(s.ErrOrStderr())
	var at revision.Revision
	if c.from.given() {
		at = c.from.locate(cluster.Now())
	}
	plan, err := transfer.PlanUndo(s.Context(), cluster, at, func(key string) error {
		return s.print(stepReport{Step: restore.Step{Action: rules.Revive, Key: key}})
	})
	if err != nil {
		return nil, err
	}
	defer plan.Close()
	s.PrintErrf("Undoing the drop of %s, as of %s: %d to revive, and %d expired since.\n",
		cluster.Prefix, plan.At.Timestamp().Time().Format(microseconds), plan.Objects, plan.Expired)
	if droppedAt := cluster.Record().DroppedAt; plan.At < droppedAt-1 {
		s.PrintErrf("The drop began at %s. Without --at, the writes up to then return too.\n", droppedAt.Timestamp().Time().Format(microseconds))
	}
	if c.dryRun {
		return nil, nil
	}
	if err := s.confirm("Restore?", "restored"); err != nil {
		return nil, err
	}
	return restoreReport{Outcome: restore.Outcome{Revived: int(plan.Objects)}, At: plan.At, Undo: cluster.Revision}, plan.Apply(s.Context(), s.progress)
}
