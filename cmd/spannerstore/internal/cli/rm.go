package cli

import (
	"fmt"

	"github.com/spf13/cobra"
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
	selector := addSelector(cmd, g)
	addYes(cmd)
	return g.runs(cmd, func(s session, args []string) (report, error) {
		selected, err := selector.selectIn(cmd, s.database, args)
		if err != nil {
			return nil, err
		}
		row, err := selected.Row(s.Context())
		if err != nil {
			return nil, err
		}
		if err := s.confirm("Delete "+printable(row.Key)+", skipping its finalizers?", "deleted"); err != nil {
			return nil, err
		}
		// It deletes the version of the object that the user was asked about, and no other.
		result, err := selected.Cluster.Remove(s.Context(), row)
		if err == nil && !result.Applied {
			err = fmt.Errorf("%s has changed since it was read, so nothing was deleted; look at it, and run rm again", printable(row.Key))
		}
		return removalReport{row.Key, momentOf(result.Revision)}, err
	})
}
