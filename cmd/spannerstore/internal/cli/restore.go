package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

type restoreCommand struct {
	*selector
	all, prune, keepUIDs, force, dryRun bool
}

func newRestore(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore [--at TIME] [-n NAMESPACE | --all | RESOURCE [NAME] | /KEY]",
		Short: "Bring objects back to an earlier state, while the cluster runs",
		Long: `Undo what people and tools did since a time, and leave what the cluster did:
revive what was deleted, and revert what was changed. It shows the plan and asks,
then makes ordinary writes past the apiserver: no admission or audit applies.

It never changes a live object's UID or status, and writes only what today's
apiservers can read. What it cannot show to be safe it skips, with the reason.
That is no failure, but it exits with 1 if it skips an object that changed after
the plan. It is safe to run again, and prints the revision that undoes it.

For a cluster that has been dropped, it undoes the drop and needs no --at.
Every key that has not expired returns, and only then are clients served.`,
		Example: `  spannerstore restore --at 20m -n shop
  spannerstore restore --at 2026-03-01T09:30:00Z cm settings -n shop --diff

  # Rewind the cluster, and delete what is newer
  spannerstore restore --at 1.5h --all --prune --dry-run

  # Undo a drop
  spannerstore restore --tenant blue`,
		Args: takes(0, 2),
	}
	c := &restoreCommand{selector: addListSelector(cmd, g)}
	c.addDiff(cmd, "show what each write would change")
	c.wholeCluster = true
	c.from = addTimeFlag(cmd, "at", "the time to go back to")
	cmd.Flags().BoolVar(&c.all, "all", false, "the whole cluster")
	cmd.Flags().BoolVar(&c.prune, "prune", false, "also delete the objects that did not exist then")
	cmd.Flags().BoolVar(&c.keepUIDs, "keep-uids", false, "give owners their old UIDs; stop every kube-controller-manager first")
	cmd.Flags().BoolVar(&c.force, "force", false, "restore the one object that is named, although the plan would skip it")
	addYes(cmd)
	cmd.Flags().BoolVar(&c.dryRun, "dry-run", false, "show the plan and change nothing")
	return g.runs(cmd, c.run)
}

func (c *restoreCommand) run(s session, args []string) (report, error) {
	if c.all && (len(args) > 0 || c.namespace != "") {
		return nil, errors.New("--all is the whole cluster, and takes no resource or namespace")
	}
	cluster, err := s.inspectWhole(*c.prefix)
	if err != nil {
		return nil, err
	}
	switch closed := cluster.Closed(); {
	case closed == nil:
		return nil, c.restoreObjects(s, args)
	case closed.Prefix != cluster.Prefix, closed.State != engine.Dropped && !closed.Undoable():
		return nil, closed.Closed()
	case len(args) > 0 || c.namespace != "":
		return nil, fmt.Errorf("only the whole cluster can come back: %w", closed.Closed())
	default:
		return c.undoDrop(s, cluster)
	}
}

func (c *restoreCommand) restoreObjects(s session, args []string) error {
	switch {
	case !c.from.given():
		return errors.New("the cluster is not dropped, so say how far to go back, as in --at 20m; `spannerstore history` shows what changed when")
	case !c.all && len(args) == 0 && c.namespace == "":
		return errors.New("say what to restore: -n NAMESPACE, RESOURCE [NAME], or --all for the whole cluster")
	}
	if err := c.load(s.Context()); err != nil {
		return err
	}
	selected, err := c.selectIn(s.Command, s.database, args)
	if err != nil {
		return err
	}
	request, err := c.request(s, selected)
	if err != nil {
		return err
	}
	if err := leaveOutParts(s, &request, selected.Cluster); err != nil {
		return err
	}
	plan, err := restore.NewPlan(s.Context(), selected.Cluster, request)
	if err != nil {
		return err
	}
	defer plan.Close()
	if err := c.printPlan(s, selected, plan); err != nil {
		return err
	}
	if plan.Writes() == 0 || c.dryRun {
		return nil
	}
	if err := s.confirm("Restore?", "restored"); err != nil {
		return err
	}
	return c.apply(s, selected.Cluster, plan, request.At)
}

func (c *restoreCommand) request(s session, selected *objects.Selection) (restore.Request, error) {
	switch {
	case selected.One == nil && selected.LacksNamespace():
		return restore.Request{}, fmt.Errorf("say which %s to restore: -n NAMESPACE, or -A for every namespace", printable(selected.Resource.Name))
	case selected.One == nil && c.force:
		return restore.Request{}, errors.New("--force is for one object; name it, as in `restore cm settings -n shop --force`")
	}
	mustExist := selected.One
	if mustExist == nil && c.namespace != "" && (selected.Resource == nil || !selected.Resource.ClusterScoped) {
		mustExist = []string{selected.Prefix + stored.Location{Resource: stored.Namespaces, Name: c.namespace}.Key()}
	}
	lookAgain := func(ctx context.Context) (*engine.Inspection, error) { return s.database.Inspect(ctx, selected.Prefix) }
	catalog, err := selected.Catalog(s.Context())
	return restore.Request{
		Prefix: selected.Prefix, Catalog: catalog, At: selected.At, Keys: selected.Bounds(), Selects: selected.Contains,
		Named: selected.Start != selected.Prefix, MustExist: mustExist, Prune: c.prune, KeepUIDs: c.keepUIDs, Force: c.force,
		Keyring: c.keyring, Command: restoreCommandLine(s.Command, selected.At), LookAgain: lookAgain,
	}, err
}

// leaveOutParts keeps a restore away from the parts of a cluster that were imported or dropped since its time.
func leaveOutParts(s session, request *restore.Request, cluster *engine.Inspection) error {
	for _, record := range cluster.Records() {
		part, keys := record.Prefix, table.Prefix(record.Prefix)
		if len(part) <= len(cluster.Prefix) || record.Closed() == nil && record.Began <= request.At {
			continue
		}
		if keys.Covers(request.Keys) {
			return fmt.Errorf("%s has been imported or dropped since that time, so it cannot go back to it", printable(part))
		}
		if !keys.Overlaps(request.Keys) {
			continue
		}
		s.PrintErrf("Note: the keys under %s are left as they are, as they have been imported or dropped since that time.\n", printable(part))
		selects := request.Selects
		request.Selects = func(key string) bool { return !keys.Contains(key) && selects(key) }
	}
	return nil
}

func (c *restoreCommand) apply(s session, cluster *engine.Inspection, plan *restore.Plan, at revision.Revision) error {
	before, batch, err := cluster.BeginRestore(s.Context())
	if err != nil {
		return err
	}
	// This comes first in case the restore is killed. A duration such as 20m would by then mean another time.
	s.PrintErrf("Restoring. If this stops, run it again with --at %d. To undo it, use --at %d --prune.\n", at, before)
	outcome, err := plan.Apply(s.Context(), batch, func(step restore.Step) error { return s.print(stepReport{Step: step, Skipped: true}) })
	if err != nil {
		return fmt.Errorf("the restore is unfinished: %w; run it again with --at %d", err, at)
	}
	if err := s.print(restoreReport{outcome, at, before}); err != nil || outcome.Overtaken == 0 {
		return err
	}
	return fmt.Errorf("%s changed after the plan; to restore that too, run it again with --at %d", countObjects(outcome.Overtaken), at)
}
