package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
)

type openReport struct {
	Prefix string `json:"opened"`
	State  string `json:"state"`
}

func (r openReport) text() string {
	if r.State == string(engine.Vacant) || r.State == string(engine.Serving) {
		return fmt.Sprintf("%s is open to clients.\n", r.Prefix)
	}
	return fmt.Sprintf("%s is open, and its tenant is still %s.\n", r.Prefix, r.State)
}

func newOpen(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "open (--prefix PREFIX | --tenant NAME)",
		Short: "Let a new cluster begin where one was dropped",
		Long: `Let a new cluster begin where one was dropped.

That ends the chance to undo the drop, so it asks first. A tenant keeps its own
keys, its state and its quotas. The command also replaces a damaged record.`,
		Example:           `  spannerstore open --prefix /team-a`,
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	out := addOutput(cmd, formatText)
	prefix := addRequiredPrefix(cmd)
	yes := addYes(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return g.withEngine(cmd.Context(), func(database *engine.Engine) error {
			cluster, err := inspectWhole(cmd, database, *prefix)
			if err != nil {
				return err
			}
			if closed := cluster.Closed(); closed != nil && closed.Prefix != cluster.Prefix {
				return closed.Closed()
			}
			if cluster.Record().State == engine.Vacant && cluster.Record().Began == 0 {
				return fmt.Errorf("%s has not been dropped; `spannerstore status` lists the prefixes that have", cluster.Prefix)
			}
			if err := confirmNewLife(cmd, cluster.Record(), "Open it to clients?", *yes); err != nil {
				return err
			}
			opened, err := cluster.Open(cmd.Context())
			if err != nil {
				return err
			}
			return out.print(cmd, openReport{Prefix: opened.Prefix, State: opened.Shown()})
		})
	}
	return cmd
}

// confirmNewLife asks before a command replaces a record that is dropped or damaged.
func confirmNewLife(cmd *cobra.Command, r engine.Record, question string, yes bool) error {
	var loss string
	switch {
	case r.State == engine.Damaged:
		loss = fmt.Sprintf("The record of %s is damaged, so nothing tells its settings, or whether its keys are whole.", r.Prefix)
	case r.State == engine.Dropped && r.Undoable():
		loss = fmt.Sprintf("%s has been dropped, and this ends the chance to undo that.", r.Prefix)
	case r.State == engine.Dropped:
		loss = fmt.Sprintf("%s has been dropped.", r.Prefix)
	}
	if loss != "" && r.Tenant {
		loss += " Every certificate with its name will be the tenant's again."
	}
	if loss != "" && !yes && !confirm(cmd, loss+" "+question) {
		return errors.New("nothing was changed; answer y, or pass --yes")
	}
	return nil
}
