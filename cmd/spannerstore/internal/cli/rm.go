package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
)

type removalReport struct {
	Deleted string `json:"deleted"`
	moment
}

func (r removalReport) text() string {
	return fmt.Sprintf("Deleted %s at revision %d.\n", printable(r.Deleted), r.Revision)
}

func newRm(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rm (RESOURCE NAME | /KEY)",
		Short: "Delete one object, past the apiserver",
		Long: `Delete one object, past the apiserver: no finalizer, admission or audit applies.

It is for an object that kubectl cannot delete. Watchers see the deletion.`,
		Example: `  spannerstore rm pods stuck -n jobs
  spannerstore rm /registry/secrets/default/lost-key --yes`,
		Args: takes(1, 2),
	}
	out := addOutput(cmd, formatText)
	selector := addSelector(cmd, g)
	yes := addYes(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return selector.withTarget(cmd, args, func(cluster *engine.Inspection, named target) error {
			row, err := selector.object(cmd.Context(), cluster.Past, named)
			if err != nil {
				return err
			}
			if !*yes && !confirm(cmd, "Delete "+printable(row.Key)+", skipping its finalizers?") {
				return errors.New("nothing was deleted; answer y, or pass --yes")
			}
			// It deletes the version of the object that the user was asked about, and no other.
			result, err := cluster.Remove(cmd.Context(), row)
			if err != nil {
				return err
			}
			if !result.Applied {
				return fmt.Errorf("%s has changed since it was read, so nothing was deleted; look at it, and run rm again", printable(row.Key))
			}
			return out.print(cmd, removalReport{row.Key, momentOf(result.Revision)})
		})
	}
	return cmd
}
