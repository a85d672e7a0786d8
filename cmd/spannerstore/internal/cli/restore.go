package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

type restoreCommand struct {
	*selector
	until     *timeFlag
	managers  []string
	audit     auditFiles
	manifests []string

	all, recursive, prune, keepUIDs, force, dryRun bool
}

func newRestore(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore [--at TIME | --from FILE] [-n NAMESPACE | --all | RESOURCE [NAME...] | RESOURCE/NAME... | /KEY... | -f MANIFESTS]",
		Short: "Bring objects back to an earlier state, or undo some changes, while the cluster runs",
		Long: `Undo what people and tools did since a time, and leave what controllers did:
revive what was deleted, and revert what was changed. It shows the plan and asks,
then makes ordinary writes past the apiserver: no admission or audit applies.

With --until or --manager it undoes only those changes, as "git revert" does. A
field that someone has changed since is left, and the plan names it. With --from
it takes the objects from an export or a snapshot of etcd.

It never changes a live object's UID or status, and writes only what today's
apiservers can read. What it cannot show to be safe it skips, with the reason.
That is no failure, but it exits with 1 if it skips an object that changed after
the plan. It is safe to run again, and says how to undo it.

For a cluster that has been dropped, it undoes the drop and needs no --at.
Every key that has not expired returns, and only then are clients served.`,
		Example: `  spannerstore restore --at 20m -n shop
  spannerstore restore --at 2026-03-01T09:30:00Z cm settings -n shop --diff

  # Only one kubectl apply, or only what one tool did
  spannerstore restore --at 20m --until 15m -f shop.yaml
  spannerstore restore --at 2h --manager argocd-controller -n shop

  # One object from last week
  spannerstore restore --from backup.db.gz cm settings -n shop

  # Rewind the cluster, and delete what is newer
  spannerstore restore --at 1.5h --all --prune --dry-run

  # Undo a drop
  spannerstore restore --tenant blue`,
		Args: cobra.ArbitraryArgs,
	}
	c := &restoreCommand{selector: addListSelector(cmd, g)}
	c.addDiff(cmd, "show what each write would change")
	c.wholeCluster = true
	c.from = addTimeFlag(cmd, "at", "the time to go back to")
	c.until = addTimeFlag(cmd, "until", "undo only the changes up to this")
	c.addFrom(cmd)
	c.audit.add(cmd)
	flags := cmd.Flags()
	flags.StringSliceVar(&c.managers, "manager", nil, "undo only the changes by these field managers; kubectl includes kubectl-patch and the like")
	flags.StringSliceVarP(&c.manifests, "filename", "f", nil, "the objects that the manifests in this `file` or directory name, or - for standard input")
	flags.BoolVarP(&c.recursive, "recursive", "R", false, "with -f, read the directories within a directory too")
	flags.BoolVar(&c.all, "all", false, "the whole cluster")
	flags.BoolVar(&c.prune, "prune", false, "also delete the objects that did not exist then")
	flags.BoolVar(&c.keepUIDs, "keep-uids", false, "give owners their old UIDs; stop every kube-controller-manager first")
	flags.BoolVar(&c.force, "force", false, "restore the objects that are named, although the plan would skip them")
	addYes(cmd)
	flags.BoolVar(&c.dryRun, "dry-run", false, "show the plan and change nothing")
	cmd.MarkFlagsMutuallyExclusive(fromFlag, "until")
	cmd.MarkFlagsMutuallyExclusive(fromFlag, "manager")
	cmd.MarkFlagsMutuallyExclusive("filename", "all-namespaces")
	return g.runs(cmd, c.run)
}

// choosesChanges reports whether only some of the changes since --at are undone.
func (c *restoreCommand) choosesChanges() bool { return c.until.given() || len(c.managers) > 0 }

func (c *restoreCommand) hasScope(args []string) bool {
	return len(args) > 0 || c.namespace != "" || len(c.manifests) > 0
}

func (c *restoreCommand) checkFlags(s session, args []string) error {
	blank := func(name string) bool { return strings.TrimSpace(name) == "" }
	switch {
	case c.all && c.hasScope(args):
		return errors.New("--all is the whole cluster, and takes no resource or namespace")
	case len(c.manifests) > 0 && len(args) > 0:
		return errors.New("name the objects either with -f or as arguments; for several files, repeat -f")
	// An unset shell variable must not widen a restore.
	case s.Flags().Changed("manager") && (len(c.managers) == 0 || slices.ContainsFunc(c.managers, blank)):
		return errors.New("--manager is empty; `spannerstore history --who` shows the managers")
	case s.Flags().Changed("filename") && len(c.manifests) == 0:
		return errors.New("-f is empty; name a file or a directory")
	default:
		return c.audit.check(args)
	}
}

func (c *restoreCommand) run(s session, args []string) (report, error) {
	if err := c.checkFlags(s, args); err != nil {
		return nil, err
	}
	cluster, err := s.inspectWhole(*c.prefix)
	if err != nil {
		return nil, err
	}
	fromFile := s.Flags().Changed(fromFlag)
	switch closed := cluster.Closed(); {
	case closed == nil && fromFile:
		return nil, withBackup(s.Command, c.file, func(backup *transfer.Backup, _ progressDisplay) error { return c.restoreObjects(s, args, backup) })
	case closed == nil:
		return nil, adviseEarliest(s.Command, args, c.restoreObjects(s, args, nil))
	case closed.Prefix != cluster.Prefix, closed.State != engine.Dropped && !closed.Undoable():
		return nil, closed.Closed()
	case fromFile:
		return nil, fmt.Errorf("only `spannerstore import` can load a file here: %w", closed.Closed())
	case c.hasScope(args) || c.choosesChanges():
		return nil, fmt.Errorf("only the whole cluster can come back: %w", closed.Closed())
	default:
		return c.undoDrop(s, cluster)
	}
}

// restoreObjects takes the past from the history if backup is nil.
func (c *restoreCommand) restoreObjects(s session, args []string, backup *transfer.Backup) error {
	switch {
	case !c.from.given() && backup == nil:
		return errors.New("the cluster is not dropped, so say how far to go back, as in --at 20m, or name a file with --from; `spannerstore history` shows what changed when")
	case !c.all && !c.hasScope(args):
		return errors.New("say what to restore: -n NAMESPACE, RESOURCE [NAME], -f MANIFESTS, or --all for the whole cluster")
	}
	if err := c.load(s.Context()); err != nil {
		return err
	}
	base, request, err := c.request(s, args, backup)
	if err != nil {
		return err
	}
	parts, err := request.LeaveOutParts(base.Cluster)
	if err != nil {
		return err
	}
	for _, part := range parts {
		s.PrintErrf("Note: the keys under %s are left as they are, as they have been imported or dropped since that time.\n", printable(part))
	}
	plan, err := restore.NewPlan(s.Context(), base.Cluster, request)
	if err != nil {
		return err
	}
	defer plan.Close()
	if err := c.checkMissing(s, plan, len(request.Objects)); err != nil {
		return err
	}
	if err := c.printPlan(s, base, plan, describeGoal(request, c.file, backup)); err != nil {
		return err
	}
	if plan.Writes() == 0 || c.dryRun {
		return nil
	}
	if err := s.confirm("Restore?", "restored"); err != nil {
		return err
	}
	return c.apply(s, base.Cluster, plan, request)
}

// request also returns the whole cluster, as a selection.
func (c *restoreCommand) request(s session, args []string, backup *transfer.Backup) (base *objects.Selection, request restore.Request, _ error) {
	ctx := s.Context()
	found, err := locate(s.Command, s.database, *c.prefix, false)
	if err != nil {
		return nil, request, err
	}
	if base, err = c.selectAt(s.Command, s.database, found, nil); err != nil {
		return nil, request, err
	}
	request = restore.Request{
		Prefix: base.Prefix, At: base.At, Prune: c.prune, KeepUIDs: c.keepUIDs, Force: c.force, Keyring: base.Keyring, Command: restore.CommandLine(base.At, clusterFlags(s.Command)...),
		LookAgain: func(ctx context.Context) (*engine.Inspection, error) { return s.database.Inspect(ctx, base.Prefix) },
	}
	if backup != nil {
		request.Command = strings.Join(append([]string{"spannerstore restore"}, clusterFlags(s.Command, fromFlag)...), " ")
		if err := c.takePastFrom(ctx, backup, base, &request); err != nil {
			return nil, request, err
		}
	}
	if request.Catalog, err = base.Catalog(ctx); err != nil {
		return nil, request, err
	}
	scope, err := c.scope(s, base, found, args)
	if err != nil {
		return nil, request, err
	}
	request.Keys, request.Selects, request.Objects = scope.Ranges(), scope.Contains, scope.Objects
	request.Named = !slices.ContainsFunc(scope.Wide, func(part *objects.Selection) bool { return part.Start == base.Prefix })
	if len(scope.Wide) > 0 && scope.Namespace(base.Prefix) != "" {
		request.Namespace = c.namespace
	}
	if c.choosesChanges() {
		request.At = base.Since()
		request.Choice, err = c.choice(s, base, scope)
	}
	return base, request, err
}

func (c *restoreCommand) choice(s session, base *objects.Selection, scope *objects.Scope) (_ *restore.Choice, err error) {
	choice := &restore.Choice{Until: base.Cluster.ReadAt.Last(), Managers: c.managers, Namespace: scope.Namespace(base.Prefix)}
	if c.until.given() {
		choice.Until = min(choice.Until, c.until.locate(base.Cluster.Now()))
	}
	if c.until.given() && choice.Until <= base.At {
		return nil, errors.New("--until must be later than --at, as in --at 20m --until 15m")
	}
	if c.until.given() && choice.Until <= base.Since() {
		return nil, fmt.Errorf("--until is before %s, where this cluster's history begins; `spannerstore history --summary` shows what has been done since", seconds(base.Since()))
	}
	choice.Audit, err = c.audit.read(s.Command, base.Since())
	return choice, err
}

func (c *restoreCommand) apply(s session, cluster *engine.Inspection, plan *restore.Plan, request restore.Request) error {
	before, batch, err := cluster.BeginRestore(s.Context())
	if err != nil {
		return err
	}
	// A duration such as 20m would mean another time by then.
	again := fmt.Sprintf("run it again with --at %d", request.At)
	switch {
	case request.File != nil:
		again = "run it again"
	case request.Choice != nil:
		again += fmt.Sprintf(" --until %d", request.Choice.Until)
	}
	// Going back to before the restore would also undo what others do meanwhile.
	summary := append([]string{fmt.Sprint("spannerstore history --summary --since ", int64(before))}, clusterFlags(s.Command)...)
	// This comes first in case the restore is killed.
	s.PrintErrf("Restoring. If this stops, %s. To undo it, see `%s`.\n", again, strings.Join(summary, " "))
	outcome, err := plan.Apply(s.Context(), batch, func(step restore.Step) error { return s.print(stepReport{Step: step, Skipped: true}) })
	if err != nil {
		return fmt.Errorf("the restore is unfinished: %w; %s", err, again)
	}
	if err := s.print(restoreReport{outcome, request.At, before}); err != nil || outcome.Overtaken == 0 {
		return err
	}
	return fmt.Errorf("%s changed after the plan; to restore that too, %s", countObjects(outcome.Overtaken), again)
}
