package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/etcdfile"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

type importCommand struct {
	importFlags
	restart, abort, follow, rehearsal, dryRun, eachTenant bool
}

// importFlags say which keys of a source go where. cutover has them too.
type importFlags struct {
	prefix *keyPrefix
	to     keyPrefix
	source sourceFlags
}

func (f *importFlags) add(cmd *cobra.Command, sourceUsage string) {
	f.prefix = addPrefix(cmd, allClusters)
	cmd.Flags().Var(&f.to, "to", "store the keys under this prefix in place of --prefix, which then defaults to /registry")
	f.source.add(cmd, sourceUsage)
	addYes(cmd)
}

// options takes what a no to the command's question means was not done, such as "imported".
func (f *importFlags) options(s session, done string) transfer.ImportOptions {
	options := transfer.ImportOptions{
		To: f.to.String(), Tenant: namedTenant(s.Command), Progress: s.progress,
		Confirm: func(question string) error { return s.confirm(question, done) },
		Inform:  func(note string) { s.tell("Note: %s.", note) },
	}
	if s.Flags().Changed("prefix") {
		options.Prefix = f.prefix.String()
	}
	return options
}

func (f *importFlags) openEtcd(ctx context.Context) (*etcdsource.Reader, error) {
	config, err := f.source.config(*f.prefix)
	if err != nil {
		return nil, err
	}
	return etcdsource.Open(ctx, config)
}

func newImport(g *globals) *cobra.Command {
	c := &importCommand{}
	cmd := &cobra.Command{
		Use:   "import (FILE | - | --each-tenant DIRECTORY | --from-etcd URL [--follow] | --abort)",
		Short: "Load an etcd snapshot, or a running etcd or kine",
		Long: `Load an etcd snapshot, or a running etcd or kine.

FILE comes from "etcdctl snapshot save" or "spannerstore export", or is a copy of
member/snap/db. It may be packed with gzip or zip, and - is standard input. Keys,
values and TTLs are kept, and so are the tenants' settings in an export. Deleted
keys and old versions are not. The database must have nothing else under the
prefix. Keys are left out only if --prefix says which to take.

It asks before it imports into a part of a cluster, or over a dropped one.

No apiserver serves the prefix until the import has finished. If it is
interrupted, the same command resumes it. It never changes a row that it did
not write.

A running source must not be in use, unless you add --follow or --rehearsal.
With --follow it copies, verifies, and then mirrors the source while the cluster
runs, and "spannerstore cutover" finishes. So does the same command without
--follow, once the apiservers are stopped, but it leaves the source open.`,
		Example: `  etcdctl snapshot save snapshot.db
  spannerstore import snapshot.db

  # Beside the clusters that the database has already
  spannerstore import snapshot.zip --prefix /registry --to /team-a

  # Into a tenant, which "spannerstore tenant add" has added
  spannerstore import snapshot.db --tenant blue

  # All that "spannerstore export --each-tenant" wrote
  spannerstore import --each-tenant backups --dry-run

  spannerstore import --from-etcd https://127.0.0.1:2379 --follow \
    --cacert ca.crt --cert client.crt --key client.key`,
		Args:    takes(0, 1),
		PreRunE: c.checkArguments,
	}
	c.add(cmd, "read the etcd or kine at these URLs")
	flags := cmd.Flags()
	flags.BoolVar(&c.follow, "follow", false, "after the copy, mirror the source's changes until interrupted")
	flags.BoolVar(&c.restart, "restart", false, "replace an unfinished import of other data")
	flags.BoolVar(&c.abort, "abort", false, "remove an unfinished import, and all that it wrote")
	flags.BoolVar(&c.rehearsal, "rehearsal", false, "copy a source that is in use, although the copy will lack its later writes")
	flags.BoolVar(&c.dryRun, "dry-run", false, "show the plan and change nothing")
	flags.BoolVar(&c.eachTenant, "each-tenant", false, "import every tenant from the directory that export --each-tenant wrote")
	for _, other := range []string{"prefix", tenantFlag, "to", "from-etcd", "abort"} {
		cmd.MarkFlagsMutuallyExclusive("each-tenant", other)
	}
	cmd.MarkFlagsMutuallyExclusive("rehearsal", "follow")
	for _, other := range []string{"from-etcd", "restart", "follow", "dry-run"} {
		cmd.MarkFlagsMutuallyExclusive("abort", other)
	}
	return g.runs(cmd, c.run)
}

type importReport struct {
	transfer.ImportResult
	Tenant  string  `json:"tenant,omitempty"`
	Seconds float64 `json:"seconds"`
}

func (r importReport) text() string {
	under := cmp.Or(r.To, r.Prefix)
	if r.Tenant != "" {
		under += " of the tenant " + r.Tenant
	}
	summary := fmt.Sprintf("Imported %d objects (%s) under %s in %.1f s.", r.Objects, byteSize(r.Bytes), under, r.Seconds)
	verified := "Verified checksum:\t" + r.Checksum
	if r.VerifiedRevision != 0 {
		summary = fmt.Sprintf("Finished the import under %s in %.1f s, with %d more objects written. Apiservers can start.", under, r.Seconds, r.Written)
		verified = fmt.Sprintf("Verified:\t%d objects (%s) at source revision %d, and mirrored since", r.Objects, byteSize(r.Bytes), r.VerifiedRevision)
	} else if earlier := r.Objects - r.Written; earlier > 0 {
		summary += fmt.Sprintf(" %d of them were there already.", earlier)
	}
	return summary + "\n" + columns(
		verified,
		fmt.Sprintf("Source revision:\t%d", r.SourceRevision),
		fmt.Sprintf("Revision now:\t%d", r.Revision))
}

type abortReport struct{ transfer.AbortResult }

func (r abortReport) text() string { return "Removed the unfinished import of " + r.Prefix + "\n" }

func (c *importCommand) checkArguments(_ *cobra.Command, args []string) error {
	if fromFile := len(args) == 1; fromFile == (len(c.source.Endpoints) > 0 || c.abort) {
		return errors.New("give exactly one of FILE, --from-etcd URL and --abort")
	}
	if c.follow && len(c.source.Endpoints) == 0 {
		return errors.New("only a running etcd or kine can be followed; give --from-etcd URL in place of FILE")
	}
	return nil
}

func (c *importCommand) run(s session, args []string) (report, error) {
	options := c.options(s, "imported")
	options.Restart, options.Rehearsal = c.restart, c.rehearsal
	switch {
	case c.abort:
		aborted, err := transfer.Abort(s.Context(), s.database, options.Destination(), s.progress)
		s.warnOfKept(aborted.Kept)
		return abortReport{aborted}, err
	case c.eachTenant:
		return nil, c.importEach(s, args[0], options)
	case c.follow && !c.dryRun:
		return c.mirror(s, options)
	default:
		return c.load(s, args, options)
	}
}

func (c *importCommand) load(s session, args []string, options transfer.ImportOptions) (report, error) {
	source, err := c.open(s, args)
	if err != nil {
		return nil, err
	}
	defer source.Close()
	return c.importFrom(s, source, options)
}

func (c *importCommand) importFrom(s session, source transfer.Source, options transfer.ImportOptions) (report, error) {
	started := time.Now()
	if file, ok := source.(*etcdfile.Reader); ok && !file.Checksummed() {
		s.tell("Note: the file has no checksum to verify, which is normal for a copy of member/snap/db.")
	}
	if c.dryRun {
		plan, err := transfer.PlanImport(s.Context(), s.database, source, options)
		return importPlanReport{plan, s.database.Database()}, err
	}
	result, err := transfer.Import(s.Context(), s.database, source, options)
	if errors.Is(err, etcdsource.ErrCompacted) {
		return nil, fmt.Errorf("%w. The source is in use: import with --follow, or from a snapshot", err)
	}
	s.warnOfKept(result.Kept)
	if transfer.IsAheadOfSpanner(s.database, result.SourceRevision) {
		s.tell("Warning: the source's revision is above the database's, so a client that has seen it can miss changes. Restart every controller and kubelet.")
	}
	return importReport{result, options.Tenant, time.Since(started).Seconds()}, err
}

func (s session) warnOfKept(kept transfer.Kept) {
	if kept.Objects > 0 {
		s.tell("Warning: the import left alone %s under the prefix that it has no record of writing, starting with %s.",
			countObjects(int(kept.Objects)), printable(kept.First))
	}
}

type closableSource interface {
	transfer.Source
	io.Closer
}

func (c *importCommand) open(s session, args []string) (closableSource, error) {
	if len(args) == 0 {
		return c.openEtcd(s.Context())
	}
	return openFile(s.Command, args[0], s.progress)
}
