package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

type importCommand struct {
	*globals
	out                    *output
	prefix                 *keyPrefix
	to                     keyPrefix
	endpoints              []string
	security               clientv3.SecureConfig
	restart, abort, follow bool
}

func newImport(g *globals) *cobra.Command {
	c := &importCommand{globals: g}
	cmd := &cobra.Command{
		Use:   "import (FILE | - | --from-etcd URL [--follow] | --abort)",
		Short: "Load an etcd snapshot, or a running etcd or kine",
		Long: `Load an etcd snapshot, or a running etcd or kine.

FILE comes from "etcdctl snapshot save" or "spannerstore export", or is a copy of
member/snap/db. It may be packed with gzip or zip, and - is standard input. Keys,
values and TTLs are kept; deleted keys and old versions are not. The database
must hold nothing else under the prefix.

No apiserver serves the prefix until the import has finished. If it is
interrupted, the same command resumes it. It never changes a row that it did
not write.

With --follow it copies, verifies, and then mirrors the source while the cluster
runs. Once the apiservers are stopped, the same command without --follow applies
the rest and finishes.`,
		Example: `  etcdctl snapshot save snapshot.db
  spannerstore import snapshot.db

  # Beside the clusters that the database holds already
  spannerstore import snapshot.zip --prefix /registry --to /team-a

  spannerstore import --from-etcd https://127.0.0.1:2379 --follow \
    --cacert ca.crt --cert client.crt --key client.key`,
		Args: takes(0, 1),
		RunE: c.run,
	}
	c.out = addOutput(cmd, formatText)
	c.prefix = addPrefix(cmd, allClusters)
	flags := cmd.Flags()
	flags.Var(&c.to, "to", "store the keys under this prefix in place of --prefix, which then defaults to /registry")
	flags.StringSliceVar(&c.endpoints, "from-etcd", nil, "read the etcd or kine at these URLs")
	flags.BoolVar(&c.follow, "follow", false, "after the copy, mirror the source's changes until interrupted")
	flags.StringVar(&c.security.Cacert, "cacert", "", "verify etcd's certificate with this CA bundle")
	flags.StringVar(&c.security.Cert, "cert", "", "identify to etcd with this certificate file")
	flags.StringVar(&c.security.Key, "key", "", "identify to etcd with this key file")
	flags.BoolVar(&c.security.InsecureSkipVerify, "insecure-skip-tls-verify", false, "do not verify etcd's certificate")
	flags.BoolVar(&c.security.InsecureTransport, "insecure-transport", true, "use no TLS for an address that has no scheme, unless TLS files are given")
	flags.BoolVar(&c.restart, "restart", false, "replace an unfinished import of other data")
	flags.BoolVar(&c.abort, "abort", false, "remove an unfinished import, and all that it wrote")
	cmd.MarkFlagsRequiredTogether("cert", "key")
	for _, other := range []string{"from-etcd", "restart", "follow"} {
		cmd.MarkFlagsMutuallyExclusive("abort", other)
	}
	return cmd
}

type importReport struct {
	transfer.ImportResult
	Prefix  string           `json:"prefix"`
	To      string           `json:"to,omitempty"`
	Skipped transfer.Skipped `json:"skipped"`
	// Missed counts the writes to a running source after the revision that was imported.
	Missed  int64   `json:"missedWrites"`
	Seconds float64 `json:"seconds"`
}

func (r importReport) text() string {
	under := cmp.Or(r.To, r.Prefix)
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

func (c *importCommand) run(cmd *cobra.Command, args []string) error {
	if fromFile := len(args) == 1; fromFile == (len(c.endpoints) > 0 || c.abort) {
		return errors.New("give exactly one of FILE, --from-etcd URL and --abort")
	}
	if c.follow && len(c.endpoints) == 0 {
		return errors.New("only a running etcd or kine can be followed; give --from-etcd URL in place of FILE")
	}
	if c.to != "" && !cmd.Flags().Changed("prefix") {
		*c.prefix = defaultCluster
	}
	ctx, progress := cmd.Context(), newProgress(cmd.ErrOrStderr())
	var result report
	err := c.withStore(ctx, func(store *kv.Store) (err error) {
		defer progress.End()
		switch {
		case c.abort:
			aborted, err := transfer.Abort(ctx, store, string(cmp.Or(c.to, *c.prefix)), progress)
			progress.End()
			warnOfKept(cmd, aborted.Kept)
			result = abortReport{aborted}
			return err
		case c.follow:
			result, err = c.mirror(cmd, store, progress)
		default:
			result, err = c.load(cmd, store, args, progress)
		}
		return err
	})
	if err != nil {
		return err
	}
	return c.out.print(cmd, result)
}

func (c *importCommand) options(progress progress) transfer.ImportOptions {
	return transfer.ImportOptions{Prefix: c.prefix.String(), To: c.to.String(), Restart: c.restart, Progress: progress}
}

func (c *importCommand) load(cmd *cobra.Command, store *kv.Store, args []string, progress progress) (report, error) {
	ctx, started := cmd.Context(), time.Now()
	source, err := c.open(cmd, args, progress)
	if err != nil {
		return nil, err
	}
	defer source.Close()
	progress.End()
	if file, ok := source.(*transfer.SnapshotReader); ok && !file.Checksummed() {
		cmd.PrintErrln("Note: the file has no checksum to verify, which is normal for a copy of member/snap/db.")
	}
	done := importReport{Prefix: c.prefix.String(), To: c.to.String(), Skipped: c.warnOfSkipped(cmd, source)}
	done.ImportResult, err = transfer.Import(ctx, store, source, c.options(progress))
	if errors.Is(err, transfer.ErrCompacted) {
		err = fmt.Errorf("%w. The source is in use: import with --follow, or from a snapshot", err)
	}
	if err != nil {
		return nil, err
	}
	progress.End()
	warnOfKept(cmd, done.Kept)
	if etcd, ok := source.(*transfer.EtcdReader); ok {
		done.Missed = c.warnOfMissed(cmd, etcd, done.SourceRevision)
	}
	// Only an etcd whose revision was bumped by hand can be ahead of the clock.
	if done.SourceRevision > int64(store.Now().Add(time.Second).Last()) {
		cmd.PrintErrln("Warning: the source's revision is above the database's, so a client that holds it can miss changes. Restart every controller and kubelet.")
	}
	done.Seconds = time.Since(started).Seconds()
	return done, nil
}

func (c *importCommand) warnOfSkipped(cmd *cobra.Command, source transfer.Source) transfer.Skipped {
	skipped, err := transfer.CountSkipped(cmd.Context(), source, c.prefix.String())
	if err != nil {
		cmd.PrintErrf("Warning: keys outside %s are not imported, and could not be counted: %v\n", c.prefix, err)
	}
	if skipped.OutsidePrefix > 0 {
		cmd.PrintErrf("Warning: the import leaves out %s outside %s.\n", english.Plural(int(skipped.OutsidePrefix), "key", ""), c.prefix)
	}
	if skipped.WithoutSlash > 0 {
		cmd.PrintErrf("Warning: the import leaves out %s with no leading slash. Another program may be using that etcd.\n",
			english.Plural(int(skipped.WithoutSlash), "key", ""))
	}
	return skipped
}

func (c *importCommand) warnOfMissed(cmd *cobra.Command, etcd *transfer.EtcdReader, imported int64) int64 {
	const advice = "Unless this is a rehearsal, drop the copy, and import again with --follow or with the apiservers stopped."
	missed, _, err := etcd.WritesSince(cmd.Context(), c.prefix.String(), imported)
	if err != nil {
		cmd.PrintErrf("Warning: the source may have been written after revision %d, and the writes could not be counted: %v. %s\n", imported, err, advice)
	} else if missed > 0 {
		cmd.PrintErrf("Warning: the source was written meanwhile, and the database lacks %s after revision %d. %s\n",
			english.Plural(int(missed), "write", ""), imported, advice)
	}
	return missed
}

func warnOfKept(cmd *cobra.Command, kept transfer.Kept) {
	if kept.Objects > 0 {
		cmd.PrintErrf("Warning: the import left alone %s under the prefix that it has no record of writing, starting with %s.\n",
			english.Plural(int(kept.Objects), "object", ""), printable(kept.First))
	}
}

type closableSource interface {
	transfer.Source
	io.Closer
}

func (c *importCommand) open(cmd *cobra.Command, args []string, progress progress) (closableSource, error) {
	if len(args) == 0 {
		return c.openEtcd(cmd)
	}
	switch path := args[0]; {
	case path == "-" && isTerminal(cmd.InOrStdin()):
		return nil, errors.New("standard input is a terminal; pipe a snapshot into the command, or name a file")
	case path == "-":
		return transfer.ReadSnapshot(cmd.Context(), "standard input", cmd.InOrStdin(), progress)
	case strings.Contains(path, "://"):
		return nil, fmt.Errorf("%s is a URL; pipe a snapshot in, as in `gcloud storage cat URL | spannerstore import -`, or read a running etcd with --from-etcd", path)
	default:
		return transfer.OpenSnapshot(cmd.Context(), path, progress)
	}
}

func (c *importCommand) openEtcd(cmd *cobra.Command) (*transfer.EtcdReader, error) {
	for i, endpoint := range c.endpoints {
		c.endpoints[i] = strings.TrimRight(strings.TrimSpace(endpoint), "/")
	}
	return transfer.OpenEtcd(cmd.Context(), c.endpoints, c.security)
}
