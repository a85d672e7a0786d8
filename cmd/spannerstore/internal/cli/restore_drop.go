package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

// undoIfDropped is restore for a cluster that has been dropped, and reports whether it has been.
func (c *restoreCommand) undoIfDropped(cmd *cobra.Command, args []string) (dropped bool, err error) {
	err = c.withEngine(cmd.Context(), func(database *engine.Engine) error {
		cluster, err := inspectWhole(cmd, database, *c.prefix)
		if err != nil {
			return err
		}
		closed := cluster.Closed()
		switch {
		case closed == nil:
			return nil
		case closed.State != engine.Dropped && !closed.Undoable():
			return closed.Closed()
		case len(args) > 0 || c.namespace != "":
			return fmt.Errorf("only the whole cluster can come back: %w", closed.Closed())
		}
		dropped = true
		if cluster, err = database.Inspect(cmd.Context(), closed.Prefix); err != nil {
			return err
		}
		cluster.OnProgress = historyProgress(cmd.ErrOrStderr())
		return c.undoDrop(cmd, cluster)
	})
	return dropped, err
}

func (c *restoreCommand) undoDrop(cmd *cobra.Command, cluster *engine.Inspection) error {
	var at revision.Revision
	if c.from.given() {
		at = c.from.locate(cluster.Now())
	}
	plan, err := transfer.PlanUndo(cmd.Context(), cluster, at, func(key string) error {
		return c.out.print(cmd, stepReport{Step: restore.Step{Action: rules.Revive, Key: key}})
	})
	if err != nil {
		return err
	}
	defer plan.Close()
	cmd.PrintErrf("Undoing the drop of %s, as of %s: %d to revive, and %d expired since.\n",
		cluster.Prefix, plan.At.Timestamp().Time().Format(microseconds), plan.Objects, plan.Expired)
	if droppedAt := cluster.Record().DroppedAt; plan.At < droppedAt-1 {
		cmd.PrintErrf("The drop began at %s. Without --at, the writes up to then return too.\n", droppedAt.Timestamp().Time().Format(microseconds))
	}
	switch {
	case c.dryRun:
		return nil
	case !*c.yes && !confirm(cmd, "Restore?"):
		return errors.New("nothing was restored; answer y, or pass --yes")
	}
	progress := newProgress(cmd.ErrOrStderr())
	err = plan.Apply(cmd.Context(), progress)
	progress.End()
	if err != nil {
		return err
	}
	return c.out.print(cmd, restoreReport{Outcome: restore.Outcome{Revived: int(plan.Objects)}, At: plan.At, Undo: cluster.Heads.Revision})
}
