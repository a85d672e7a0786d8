package cli

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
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
		plan, err := s.confirmDrop(cluster, "Delete")
		if err != nil {
			return nil, err
		}
		return s.drop(plan, cluster, *quiet)
	})
}

// confirmDrop takes the start of the question.
func (s session) confirmDrop(cluster *engine.Inspection, what string) (transfer.DropPlan, error) {
	plan, err := transfer.PlanDrop(s.Context(), cluster)
	if err != nil {
		return plan, err
	}
	question := fmt.Sprintf("%s all %d objects (%s) under %s in %s?", what, plan.Objects, byteSize(plan.Bytes), plan.Prefix, s.database.Database())
	return plan, s.confirm(question, "deleted")
}

func (s session) drop(plan transfer.DropPlan, cluster *engine.Inspection, quiet time.Duration) (report, error) {
	return dropReport{plan, cluster.Record().UndoCommand()}, transfer.Drop(s.Context(), s.database, plan, quiet, s.progress)
}

func newTenantRm(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "rm NAME",
		Aliases: []string{"remove", "delete"},
		Short:   "Suspend a tenant, and delete all its objects",
		Long: `Suspend a tenant, and delete all its objects. Its apiservers need not be stopped.

Clients with its name are refused afterwards. "spannerstore restore" undoes the
drop, and leaves the tenant suspended. If it is interrupted, run it again.`,
		Example: `  spannerstore export blue.db --tenant blue
  spannerstore tenant rm blue`,
		Args:              takes(1, 1),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	addYes(cmd)
	return g.runs(cmd, func(s session, args []string) (report, error) {
		tenant, err := inspectTenant(cmd, s.database, strings.TrimSpace(args[0]))
		if err != nil {
			return nil, err
		}
		if !tenant.Record().Tenant {
			return nil, fmt.Errorf("%s is no tenant's, and its apiservers may be running; `spannerstore drop --prefix %[1]s` deletes such a cluster", tenant.Prefix)
		}
		if _, err := s.confirmDrop(tenant, "Suspend the tenant, and delete"); err != nil {
			return nil, err
		}
		suspended, err := s.suspend(tenant)
		if err != nil {
			return nil, err
		}
		// Its clients have gone on writing until now.
		plan, err := transfer.PlanDrop(s.Context(), suspended)
		if err != nil {
			return nil, err
		}
		return s.drop(plan, suspended, 0)
	})
}

// suspend returns the tenant as it is afterwards. It fails if anyone else has changed the tenant's record since it was inspected.
func (s session) suspend(tenant *engine.Inspection) (*engine.Inspection, error) {
	r := tenant.Record()
	if r.Access == engine.Suspended || r.Closed() != nil {
		return tenant, nil
	}
	stored, err := tenant.SetTenant(s.Context(), engine.Suspended, r.Quota)
	if err != nil {
		return nil, err
	}
	now, err := s.database.Inspect(s.Context(), tenant.Prefix)
	if err == nil && (now.Record().Began != stored.Began || now.Record().Access != engine.Suspended) {
		err = fmt.Errorf("somebody has changed the tenant %s since it was suspended, so nothing was deleted; look at it, and try again", r.TenantName())
	}
	return now, err
}
