package cli

import (
	"context"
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

func (c *restoreCommand) request(cmd *cobra.Command, past *history.Past, named target) (restore.Request, error) {
	prefix := c.prefix.String()
	switch {
	case !strings.HasPrefix(named.start, prefix):
		return restore.Request{}, fmt.Errorf("%s is not under %s; give its cluster's --prefix", printable(named.start), prefix)
	case named.resource != nil && named.name == nil && c.inDefaultNamespace(named) != named.start:
		return restore.Request{}, fmt.Errorf("say which %s to restore: -n NAMESPACE, or -A for every namespace", printable(named.resource.Name))
	case c.force && c.oneObject(named) == nil:
		return restore.Request{}, errors.New("--force is for one object; name it, as in `restore cm settings -n shop --force`")
	}
	catalog, err := c.readCatalog(cmd.Context(), past.Present)
	selected, at := c.selection(named), c.from.locate(past.Now())
	mustExist := c.oneObject(named)
	if mustExist == nil && c.namespace != "" && (named.resource == nil || !named.resource.ClusterScoped) {
		mustExist = []string{prefix + stored.Location{Resource: stored.Namespaces, Name: c.namespace}.Key()}
	}
	return restore.Request{
		Prefix: prefix, Catalog: catalog, At: at, Keys: selected.within, Selects: selected.contains,
		Named: named.start != prefix, MustExist: mustExist, Prune: c.prune, KeepUIDs: c.keepUIDs, Force: c.force,
		Keyring: c.objects.keyring, Command: restoreCommandLine(cmd, at), LookAgain: c.lookAgain,
	}, err
}

func (c *restoreCommand) lookAgain(ctx context.Context) (*history.Past, error) {
	cluster, err := c.engine.Inspect(ctx, c.prefix.String())
	if err != nil {
		return nil, err
	}
	return cluster.Past, nil
}

// oneObject returns where the object that is named may be, or nil if the scope is wider.
func (s *selector) oneObject(named target) []string {
	if strings.HasSuffix(named.key, "/") {
		return nil
	}
	return s.objectKeys(named)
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
	if err := leaveOutParts(cmd, &request, undo.PartsOutOfReach(request.At)); err != nil {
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
	case !*c.yes && !confirm(cmd, "Restore?"):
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
