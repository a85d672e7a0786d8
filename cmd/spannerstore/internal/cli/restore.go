package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
)

type restoreCommand struct {
	*selector
	out                                 *output
	all, prune, keepUIDs, force, dryRun bool
	yes                                 *bool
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
An object that changes after the plan is skipped too, and only then is the exit
code 1. It is safe to run again, and prints the revision that undoes it.

For a cluster that has been dropped, it undoes the drop and needs no other flag.
Every key that has not expired returns, and only then are clients served.`,
		Example: `  spannerstore restore --at 20m -n shop
  spannerstore restore --at 2026-03-01T09:30:00Z cm settings -n shop --diff

  # Rewind the cluster, and delete what is newer
  spannerstore restore --at 1.5h --all --prune --dry-run

  # Undo a drop
  spannerstore restore --tenant blue`,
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
	c.yes = addYes(cmd)
	cmd.Flags().BoolVar(&c.dryRun, "dry-run", false, "show the plan and change nothing")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if c.all && (len(args) > 0 || c.namespace != "") {
			return errors.New("--all is the whole cluster, and takes no resource or namespace")
		}
		if dropped, err := c.undoIfDropped(cmd, args); dropped || err != nil {
			return err
		}
		switch {
		case !c.from.given():
			return errors.New("the cluster is not dropped, so say how far to go back, as in --at 20m; `spannerstore history` shows what changed when")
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

// leaveOutParts keeps a restore away from the parts of a cluster whose past is not the cluster's.
func leaveOutParts(cmd *cobra.Command, request *restore.Request, parts []string) error {
	for _, part := range parts {
		keys := table.Prefix(part)
		if keys.Covers(request.Keys) {
			return fmt.Errorf("%s has been imported or dropped since that time, so it cannot go back to it", printable(part))
		}
		if !keys.Overlaps(request.Keys) {
			continue
		}
		cmd.PrintErrf("Note: the keys under %s are left as they are, as they have been imported or dropped since that time.\n", printable(part))
		selects := request.Selects
		request.Selects = func(key string) bool { return !keys.Contains(key) && selects(key) }
	}
	return nil
}
