package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
)

type restoreCommand struct {
	*selector
	out                                      *output
	all, prune, keepUIDs, force, yes, dryRun bool
}

func newRestore(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore --at TIME (-n NAMESPACE | --all | RESOURCE [NAME] | /KEY)",
		Short: "Bring objects back to an earlier state, while the cluster runs",
		Long: `Undo what people and tools did since a time, and leave what the cluster did:
revive what was deleted, and revert what was changed. It shows the plan and asks,
then makes ordinary writes past the apiserver: no admission or audit applies.

It never changes a live object's UID or status, and writes only what today's
apiservers can read. What it cannot show to be safe it skips, with the reason.
An object that changes after the plan is skipped too, and only then is the exit
code 1. It is safe to run again, and prints the revision that undoes it.`,
		Example: `  spannerstore restore --at 20m -n shop
  spannerstore restore --at 2026-03-01T09:30:00Z cm settings -n shop --diff

  # Rewind the cluster, and delete what is newer
  spannerstore restore --at 1.5h --all --prune --dry-run`,
		Args: takes(0, 2),
	}
	c := &restoreCommand{selector: addListSelector(cmd, g), out: addOutput(cmd, formatText)}
	c.objects = addObjectReader(cmd, "show what each write would change")
	c.keysInPrefix = true
	c.from = addTimeFlag(cmd, "at", "the time to go back to")
	cmd.Flags().BoolVar(&c.all, "all", false, "the whole cluster")
	cmd.Flags().BoolVar(&c.prune, "prune", false, "also delete the objects that did not exist then")
	cmd.Flags().BoolVar(&c.keepUIDs, "keep-uids", false, "give owners their old UIDs; stop every kube-controller-manager first")
	cmd.Flags().BoolVar(&c.force, "force", false, "restore the one object that is named, although the plan would skip it")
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
		if err := c.objects.load(cmd.Context()); err != nil {
			return err
		}
		return c.withTarget(cmd, args, func(cluster *engine.Inspection, named target) error {
			return c.run(cmd, cluster, named)
		})
	}
	return cmd
}

func (c *restoreCommand) request(cmd *cobra.Command, past *history.Past, named target) (restore.Request, error) {
	prefix := c.prefix.String()
	switch {
	case !strings.HasPrefix(named.start, prefix):
		return restore.Request{}, fmt.Errorf("%s is not under %s; give its cluster's --prefix", printable(named.start), prefix)
	case named.resource != nil && named.name == nil && c.inDefaultNamespace(named) != named.start:
		return restore.Request{}, fmt.Errorf("say which %s to restore: -n NAMESPACE, or -A for every namespace", named.resource.Name)
	case c.force && c.oneObject(named) == nil:
		return restore.Request{}, errors.New("--force is for one object; name it, as in `restore cm settings -n shop --force`")
	}
	catalog, err := readCatalog(cmd.Context(), past.Present, prefix)
	selected, at := c.selection(named), c.from.locate(past.Now())
	mustExist := c.oneObject(named)
	if mustExist == nil && c.namespace != "" && (named.resource == nil || !named.resource.ClusterScoped) {
		mustExist = []string{prefix + stored.Location{Resource: stored.Namespaces, Name: c.namespace}.Key()}
	}
	return restore.Request{
		Prefix: prefix, Catalog: catalog, At: at, Keys: selected.within, Selects: selected.contains,
		Named: named.start != prefix, MustExist: mustExist, Prune: c.prune, KeepUIDs: c.keepUIDs, Force: c.force,
		Keyring: c.objects.keyring, Command: restoreCommandLine(cmd, at),
	}, err
}

// oneObject returns where the object that is named may be, or nil if the scope is wider.
func (c *restoreCommand) oneObject(named target) []string {
	if strings.HasSuffix(named.key, "/") {
		return nil
	}
	return c.objectKeys(named)
}

func (c *restoreCommand) printStep(cmd *cobra.Command, prefix string, write restore.Write) error {
	report := stepReport{Step: write.Step}
	if c.objects.withDiff && write.Action != rules.Leave {
		var sides [2]*stored.Object
		for i, value := range [][]byte{write.Before, write.After} {
			if value != nil {
				sides[i] = c.objects.keyring.Open(cmd.Context(), stored.ResourceOf(write.Key[len(prefix):]), write.Key, value)
			}
		}
		report.Diff = c.objects.diff(sides[0], sides[1])
	}
	return c.out.print(cmd, report)
}

func (c *restoreCommand) run(cmd *cobra.Command, cluster *engine.Inspection, named target) error {
	undo, err := cluster.Undo(cmd.Context())
	if err != nil {
		return err
	}
	request, err := c.request(cmd, undo.Past, named)
	if err != nil {
		return err
	}
	plan, err := restore.NewPlan(cmd.Context(), undo.Past, request)
	if err != nil {
		return err
	}
	defer plan.Close()
	if err := plan.Each(func(write restore.Write) error { return c.printStep(cmd, request.Prefix, write) }); err != nil {
		return err
	}
	cmd.PrintErr(summarizePlan(plan, request.At, c.force))
	switch {
	case plan.Writes() == 0, c.dryRun:
		return nil
	case !c.yes && !confirm(cmd, "Restore?"):
		return errors.New("nothing was restored; answer y, or pass --yes")
	}
	return c.apply(cmd, undo, plan, request.At)
}

func (c *restoreCommand) apply(cmd *cobra.Command, undo engine.Undo, plan *restore.Plan, at revision.Revision) error {
	before, batch, err := undo.Begin(cmd.Context())
	if err != nil {
		return err
	}
	// This comes first, for a restore that is killed. A duration would by then mean another time.
	cmd.PrintErrf("Restoring. If this stops, run it again with --at %d. To undo it, use --at %d --prune.\n", at, before)
	outcome, err := plan.Apply(cmd.Context(), batch, func(step restore.Step) error { return c.out.print(cmd, stepReport{Step: step, Skipped: true}) })
	if err != nil {
		return fmt.Errorf("the restore is unfinished: %w; run it again with --at %d", err, at)
	}
	if err := c.out.print(cmd, restoreReport{outcome, at, before}); err != nil || outcome.Overtaken == 0 {
		return err
	}
	return fmt.Errorf("%s changed after the plan; to restore that too, run it again with --at %d", countObjects(outcome.Overtaken), at)
}
