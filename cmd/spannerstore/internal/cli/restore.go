package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/past"
	"github.com/spannerstore/spannerstore/internal/revision"
)

type restoreCommand struct {
	*selector
	out                               *output
	all, prune, keepUIDs, yes, dryRun bool
}

func newRestore(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore --at TIME (-n NAMESPACE | --all | RESOURCE [NAME] | /KEY)",
		Short: "Bring objects back to an earlier state, while the cluster runs",
		Long: `Revive the objects that were deleted since a time, and revert those that were
changed. It shows the plan and asks, then makes ordinary writes past the
apiserver: no admission or audit applies. A deleted namespace or
CustomResourceDefinition comes back with its objects.

Leases, Events and allocator state stay as they are unless they are named. An
object that changes after the plan is skipped, and the exit code is then 1. It is
safe to run again, and prints the revision that undoes it.

A deleted owner comes back with a new UID, because the garbage collector
remembers the old one and could delete its dependents again.`,
		Example: `  spannerstore restore --at 20m -n shop
  spannerstore restore --at 2026-03-01T09:30:00Z cm settings -n shop --yes

  # Rewind the cluster, and delete what is newer
  spannerstore restore --at 1.5h --all --prune --dry-run`,
		Args: takes(0, 2),
	}
	c := &restoreCommand{selector: addListSelector(cmd, g), out: addOutput(cmd, formatText)}
	c.from = addTimeFlag(cmd, "at", "the time to go back to")
	cmd.Flags().BoolVar(&c.all, "all", false, "the whole cluster")
	cmd.Flags().BoolVar(&c.prune, "prune", false, "also delete the objects that did not exist then")
	cmd.Flags().BoolVar(&c.keepUIDs, "keep-uids", false, "give owners their old UIDs; stop every kube-controller-manager first")
	cmd.Flags().BoolVarP(&c.yes, "yes", "y", false, "do not ask first")
	cmd.Flags().BoolVar(&c.dryRun, "dry-run", false, "show the plan and change nothing")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		switch {
		case !c.from.given():
			return errors.New("say how far to go back, as in --at 20m; `spannerstore history` shows what changed when")
		case c.all && (len(args) > 0 || c.namespace != ""):
			return errors.New("--all is the whole cluster, and takes no resource or namespace")
		case !c.all && len(args) == 0 && c.namespace == "":
			return errors.New("say what to restore: -n NAMESPACE, RESOURCE [NAME], or --all for the whole cluster")
		}
		return c.withHistory(cmd.Context(), args, func(store *kv.Store, history *past.History, named target) error {
			return c.run(cmd, store, history, named)
		})
	}
	return cmd
}

func (c *restoreCommand) request(ctx context.Context, history *past.History, named target) (restore.Request, error) {
	prefix := c.prefix.String()
	switch {
	case c.prefix.String() == string(allClusters) && named.resource == nil:
		return restore.Request{}, errors.New("restore takes one cluster at a time; give its --prefix")
	case !strings.HasPrefix(named.start, prefix):
		return restore.Request{}, fmt.Errorf("%s is not under %s; give its cluster's --prefix", printable(named.start), prefix)
	case named.resource != nil && named.name == nil && c.inDefaultNamespace(named) != named.start:
		return restore.Request{}, fmt.Errorf("say which %s to restore: -n NAMESPACE, or -A for every namespace", named.resource.Name)
	}
	catalog, err := readCatalog(ctx, history.Present, prefix)
	selected := c.selection(named)
	return restore.Request{
		Prefix: prefix, Catalog: catalog, At: c.from.locate(history.Now()), Keys: selected.within, Selects: selected.contains,
		Named: named.start != prefix, Prune: c.prune, KeepUIDs: c.keepUIDs,
	}, err
}

func (c *restoreCommand) run(cmd *cobra.Command, store *kv.Store, history *past.History, named target) error {
	request, err := c.request(cmd.Context(), history, named)
	if err != nil {
		return err
	}
	plan, err := restore.NewPlan(cmd.Context(), history, request)
	if err != nil {
		return err
	}
	defer plan.Close()
	if err := plan.Each(func(step restore.Step) error { return c.out.print(cmd, stepReport{Step: step}) }); err != nil {
		return err
	}
	cmd.PrintErr(summarizePlan(plan, request.At))
	switch {
	case len(plan.Counts) == 0, c.dryRun:
		return nil
	case !c.yes && !confirm(cmd, "Restore?"):
		return errors.New("nothing was restored; answer y, or pass --yes")
	}
	return c.apply(cmd, store, plan, request.At)
}

func (c *restoreCommand) apply(cmd *cobra.Command, store *kv.Store, plan *restore.Plan, at revision.Revision) error {
	// Like a server's, these commits could otherwise hide that the database came from a backup.
	if err := maintain.PrepareToWrite(cmd.Context(), store); err != nil {
		return err
	}
	before, err := store.Heads(cmd.Context())
	if err != nil {
		return err
	}
	// This comes first, for a restore that is killed. A duration would by then mean another time.
	cmd.PrintErrf("Restoring. If this stops, run it again with --at %d. To undo it, use --at %d --prune.\n", at, before.Revision)
	outcome, err := plan.Apply(cmd.Context(), store, func(step restore.Step) error { return c.out.print(cmd, stepReport{step, true}) })
	if err != nil {
		return fmt.Errorf("the restore is unfinished: %w; run it again with --at %d", err, at)
	}
	if err := c.out.print(cmd, restoreReport{outcome, at, before.Revision}); err != nil || outcome.Skipped == 0 {
		return err
	}
	return fmt.Errorf("%s changed after the plan; to restore that too, run it again with --at %d", countObjects(outcome.Skipped), at)
}
