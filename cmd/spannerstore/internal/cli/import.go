package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

type importCommand struct {
	*globals
	out            *output
	prefix         *keyPrefix
	endpoints      []string
	security       clientv3.SecureConfig
	restart, abort bool
}

func newImport(g *globals) *cobra.Command {
	c := &importCommand{globals: g}
	cmd := &cobra.Command{
		Use:   "import (FILE | --from-etcd URL | --abort)",
		Short: "Load an etcd snapshot, or a running etcd or kine",
		Long: `Load an etcd snapshot, or a running etcd or kine.

FILE comes from "etcdctl snapshot save" or "spannerstore export", or is a copy of
member/snap/db. Keys, values and TTLs are kept; deleted keys and old versions are
not. The database must hold nothing else under the prefix.

No apiserver serves the prefix until the import has been verified. If it is
interrupted, the same command resumes it.`,
		Example: `  etcdctl snapshot save snapshot.db
  spannerstore import snapshot.db

  # One cluster, beside those that the database holds already
  spannerstore import snapshot.db --prefix /staging

  spannerstore import --from-etcd https://127.0.0.1:2379 \
    --cacert ca.crt --cert client.crt --key client.key`,
		Args: takes(0, 1),
		RunE: c.run,
	}
	c.out = addOutput(cmd, formatText)
	c.prefix = addPrefix(cmd, allClusters)
	flags := cmd.Flags()
	flags.StringSliceVar(&c.endpoints, "from-etcd", nil, "read the etcd or kine at these URLs, at one revision")
	flags.StringVar(&c.security.Cacert, "cacert", "", "verify etcd's certificate with this CA bundle")
	flags.StringVar(&c.security.Cert, "cert", "", "identify to etcd with this certificate file")
	flags.StringVar(&c.security.Key, "key", "", "identify to etcd with this key file")
	flags.BoolVar(&c.security.InsecureSkipVerify, "insecure-skip-tls-verify", false, "do not verify etcd's certificate")
	flags.BoolVar(&c.security.InsecureTransport, "insecure-transport", true, "use no TLS for an address that has no scheme, unless TLS files are given")
	flags.BoolVar(&c.restart, "restart", false, "replace an unfinished import of other data")
	flags.BoolVar(&c.abort, "abort", false, "remove an unfinished import, and all that it wrote")
	cmd.MarkFlagsRequiredTogether("cert", "key")
	for _, other := range []string{"from-etcd", "restart", "prefix"} {
		cmd.MarkFlagsMutuallyExclusive("abort", other)
	}
	return cmd
}

type importReport struct {
	transfer.ImportResult
	Prefix         string  `json:"prefix"`
	SourceRevision int64   `json:"sourceRevision,string"`
	Seconds        float64 `json:"seconds"`
}

func (r importReport) text() string {
	summary := fmt.Sprintf("Imported %d objects (%s) under %s in %.1f s.", r.Objects, byteSize(r.Bytes), r.Prefix, r.Seconds)
	if earlier := r.Objects - r.Written; earlier > 0 {
		summary += fmt.Sprintf(" %d of them were there already.", earlier)
	}
	return summary + "\n" + columns(
		"Verified checksum:\t"+r.Checksum,
		fmt.Sprintf("Source revision:\t%d", r.SourceRevision),
		fmt.Sprintf("Revision now:\t%d", r.Revision))
}

type abortReport struct {
	Aborted string `json:"aborted"`
}

func (r abortReport) text() string { return "Removed the unfinished import of " + r.Aborted + "\n" }

func (c *importCommand) run(cmd *cobra.Command, args []string) error {
	if fromFile := len(args) == 1; fromFile == (len(c.endpoints) > 0 || c.abort) {
		return errors.New("give exactly one of FILE, --from-etcd URL and --abort")
	}
	ctx, progress := cmd.Context(), newProgress(cmd.ErrOrStderr())
	var result report
	err := c.withStore(ctx, func(store *kv.Store) (err error) {
		defer progress.End()
		if c.abort {
			prefix, err := transfer.Abort(ctx, store, progress)
			result = abortReport{prefix}
			return err
		}
		result, err = c.load(cmd, store, args, progress)
		return err
	})
	if err != nil {
		return err
	}
	return c.out.print(cmd, result)
}

func (c *importCommand) load(cmd *cobra.Command, store *kv.Store, args []string, progress progress) (report, error) {
	started := time.Now()
	source, err := c.open(cmd.Context(), args, progress)
	if err != nil {
		return nil, err
	}
	defer source.Close()
	progress.End()
	if file, ok := source.(*transfer.SnapshotReader); ok && !file.Checksummed() {
		cmd.PrintErrln("Note: the file has no checksum to verify, which is normal for a copy of member/snap/db.")
	}
	result, err := transfer.Import(cmd.Context(), store, source, transfer.ImportOptions{Prefix: c.prefix.String(), Restart: c.restart, Progress: progress})
	if err != nil {
		return nil, err
	}
	progress.End()
	// Only an etcd whose revision was bumped by hand can be ahead of the clock.
	if source.Revision() > int64(store.Now().Add(time.Second).Last()) {
		cmd.PrintErrln("Warning: the source's revision is above the database's, so a client that holds it can miss changes. Restart every controller and kubelet.")
	}
	return importReport{result, c.prefix.String(), source.Revision(), time.Since(started).Seconds()}, nil
}

type closableSource interface {
	transfer.Source
	io.Closer
}

func (c *importCommand) open(ctx context.Context, args []string, progress progress) (closableSource, error) {
	if len(args) == 0 {
		for i, endpoint := range c.endpoints {
			c.endpoints[i] = strings.TrimRight(strings.TrimSpace(endpoint), "/")
		}
		return transfer.OpenEtcd(ctx, c.endpoints, c.security)
	}
	switch path := args[0]; {
	case path == "-":
		return nil, errors.New("a snapshot cannot be read from standard input; save it to a file first")
	case strings.Contains(path, "://"):
		return nil, fmt.Errorf("%s is a URL; download a snapshot first, or read a running etcd with --from-etcd", path)
	default:
		return transfer.OpenSnapshot(ctx, path, progress)
	}
}
