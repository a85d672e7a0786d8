package cli

import (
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
keys, its state and its quotas. The command also replaces a damaged record, and
frees a prefix whose move from etcd has been called off.`,
		Example:           `  spannerstore open --prefix /team-a`,
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	prefix := addRequiredPrefix(cmd)
	addYes(cmd)
	return g.runs(cmd, func(s session, _ []string) (report, error) {
		cluster, err := s.inspectWhole(*prefix)
		if err != nil {
			return nil, err
		}
		if closed := cluster.Closed(); closed != nil && closed.Prefix != cluster.Prefix {
			return nil, closed.Closed()
		}
		if cluster.Record().State == engine.Vacant && cluster.Record().Began == 0 && !cluster.Awaited() {
			return nil, fmt.Errorf("%s has not been dropped; `spannerstore status` lists the prefixes that have", cluster.Prefix)
		}
		if cluster.Awaited() {
			if err := s.confirm(cluster.Prefix+" is kept for a cluster that is moving from etcd. Open it, empty, to clients?", "changed"); err != nil {
				return nil, err
			}
		}
		if err := s.confirmNewLife(cluster.Record(), "Open it to clients?"); err != nil {
			return nil, err
		}
		opened, err := cluster.Open(s.Context())
		return openReport{Prefix: opened.Prefix, State: opened.Shown()}, err
	})
}

// confirmNewLife asks before a command replaces a record that is dropped or damaged.
func (s session) confirmNewLife(r engine.Record, question string) error {
	var loss string
	switch {
	case r.State == engine.Damaged:
		loss = fmt.Sprintf("The record of %s is damaged, so nothing tells its settings, or whether its keys are whole.", r.Prefix)
	case r.State == engine.Dropped && r.Undoable():
		loss = fmt.Sprintf("%s has been dropped, and this ends the chance to undo that.", r.Prefix)
	case r.State == engine.Dropped:
		loss = fmt.Sprintf("%s has been dropped.", r.Prefix)
	default:
		return nil
	}
	if r.Tenant {
		loss += " Every certificate with its name will be the tenant's again."
	}
	return s.confirm(loss+" "+question, "changed")
}
