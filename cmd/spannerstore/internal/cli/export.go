package cli

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

type exportReport struct {
	transfer.ExportResult
	File    string  `json:"file"`
	Prefix  string  `json:"prefix"`
	Seconds float64 `json:"seconds"`
}

func (r exportReport) text() string {
	file := r.File
	if file == "-" {
		file = "standard output"
	}
	return fmt.Sprintf("Exported %d objects (%s) under %s to %s in %.1f s.\n", r.Objects, byteSize(r.Bytes), r.Prefix, file, r.Seconds) +
		columns(
			"Checksum:\t"+r.Checksum,
			"As of:\t"+r.Time.Format(time.RFC3339Nano),
			fmt.Sprintf("Revision in etcd:\t%d", r.EtcdRevision))
}

type exportCommand struct {
	*globals
	out              *output
	prefix           *keyPrefix
	at               *timeFlag
	to               keyPrefix
	gzip, eachTenant bool
}

func newExport(g *globals) *cobra.Command {
	c := &exportCommand{globals: g}
	cmd := &cobra.Command{
		Use:   "export (FILE | - | --each-tenant DIRECTORY)",
		Short: "Write a consistent snapshot in etcd's format",
		Long: `Write a consistent snapshot in etcd's format, while apiservers run.

"spannerstore import" and "etcdutl snapshot restore" both accept the file, the
latter once it is uncompressed. It holds the tenants' settings too. It is private
to its owner, and appears, or replaces FILE, only when it is complete. With - the
snapshot goes to standard output, and the report to standard error.`,
		Example: `  spannerstore export backup.db
  spannerstore export - --gzip | gcloud storage cp - gs://backups/cluster.db.gz

  # One cluster of several, as it was before a mistake
  spannerstore export before.db --prefix /staging --at 20m
  spannerstore export before.db --at 2026-03-01T09:30:00Z

  # A tenant for an etcd of its own, and every tenant in a file of its own
  spannerstore export blue.db --tenant blue --to /registry
  spannerstore export --each-tenant backups --gzip`,
		Args: takes(1, 1),
		RunE: c.run,
	}
	c.out = addOutput(cmd, formatText)
	c.prefix = addPrefix(cmd, allClusters)
	c.at = addTimeFlag(cmd, "at", "read the past, within version retention")
	cmd.Flags().BoolVar(&c.gzip, "gzip", false, "compress the snapshot, which is the default if FILE ends in .gz")
	cmd.Flags().Var(&c.to, "to", "write the keys under this prefix in place of --prefix, which then defaults to /registry, or to the tenant's")
	cmd.Flags().BoolVar(&c.eachTenant, "each-tenant", false, "write NAME.db for each tenant into a directory")
	for _, other := range []string{"prefix", tenantFlag, "to"} {
		cmd.MarkFlagsMutuallyExclusive("each-tenant", other)
	}
	return cmd
}

func (c *exportCommand) run(cmd *cobra.Command, args []string) error {
	path := args[0]
	if !cmd.Flags().Changed("gzip") {
		c.gzip = strings.EqualFold(filepath.Ext(path), ".gz")
	}
	switch {
	case strings.Contains(path, "://"):
		return fmt.Errorf("%s is a URL; pipe the snapshot into the bucket's own tool, as in `spannerstore export - --gzip | gcloud storage cp - URL`", path)
	case path == "-" && c.eachTenant:
		return errors.New("--each-tenant writes several files; name a directory")
	case path == "-" && isTerminal(cmd.OutOrStdout()):
		return errors.New("standard output is a terminal; pipe the snapshot into another command, or name a file")
	}
	if c.to != "" && !cmd.Flags().Changed("prefix") {
		*c.prefix = defaultCluster
	}
	err := c.withEngine(cmd.Context(), func(database *engine.Engine) error {
		if c.eachTenant {
			return c.exportEach(cmd, database, path)
		}
		found, err := locate(cmd, database, *c.prefix, c.to == "")
		if err != nil {
			return err
		}
		if err := checkTenantIsWhole(cmd, found); err != nil {
			return err
		}
		return c.export(cmd, database, found.prefix.String(), path)
	})
	if err != nil && path == "-" {
		// The other end of a pipe sees only the end of its input, and stores what it has.
		return fmt.Errorf("%w; no whole snapshot was written to standard output", err)
	}
	return err
}

// checkTenantIsWhole refuses to leave out a tenant's keys, unless --prefix says which to take.
func checkTenantIsWhole(cmd *cobra.Command, found place) error {
	if found.tenant == nil || cmd.Flags().Changed("prefix") {
		return nil
	}
	all, taken := table.Prefix(found.tenant.Prefix), table.Prefix(found.prefix.String())
	for _, keys := range []table.Range{{Start: all.Start, End: taken.Start}, {Start: taken.End, End: all.End}} {
		if keys.Empty() {
			continue
		}
		other, err := found.tenant.Present.First(cmd.Context(), keys)
		if err != nil {
			return err
		}
		if other != nil {
			return fmt.Errorf("--to renames only the apiservers' keys, and the tenant has others, such as %s; leave out --to, or add --prefix %s to take those alone",
				printable(other.Key), found.keyspace().Named(found.prefix.String()))
		}
	}
	return nil
}

// writeSnapshot sends the snapshot to a file, or else to standard output, where no report may then go.
func writeSnapshot(cmd *cobra.Command, database *engine.Engine, path string, options transfer.ExportOptions) (transfer.ExportResult, error) {
	if path != "-" {
		return transfer.Export(cmd.Context(), database, path, options)
	}
	stdout := cmd.OutOrStdout()
	cmd.SetOut(cmd.ErrOrStderr())
	return transfer.ExportTo(cmd.Context(), database, stdout, options)
}

// time returns what --at says, or the zero time.
func (c *exportCommand) time(cmd *cobra.Command, database *engine.Engine) (time.Time, error) {
	heads, err := database.Heads(cmd.Context())
	if err != nil {
		return time.Time{}, err
	}
	return c.at.resolve(heads.ReadAt.Time()), nil
}

func (c *exportCommand) export(cmd *cobra.Command, database *engine.Engine, prefix, path string) error {
	started := time.Now()
	at, err := c.time(cmd, database)
	if err != nil {
		return err
	}
	progress := newProgress(cmd.ErrOrStderr())
	result, err := writeSnapshot(cmd, database, path, transfer.ExportOptions{
		Prefix: prefix, To: c.to.String(), At: at, Gzip: c.gzip, Progress: progress,
	})
	progress.End()
	if err != nil {
		return err
	}
	for _, prefix := range result.LeftOut {
		cmd.PrintErrf("Warning: %s is left out, as an import or a drop of it is unfinished.\n", printable(prefix))
	}
	if len(result.Oversized) > 0 {
		cmd.PrintErrf("Warning: an etcd with default flags takes requests of 1.5 MiB, so it could not change or delete the %s below. "+
			"To restore into etcd, start it with --max-request-bytes=3145728.\n", english.Plural(len(result.Oversized), "object", ""))
	}
	for _, key := range result.Oversized {
		cmd.PrintErrln(" ", printable(key))
	}
	return c.out.print(cmd, exportReport{result, path, prefix, time.Since(started).Seconds()})
}
