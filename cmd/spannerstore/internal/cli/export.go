package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/transfer"
)

// noteTimeout is short, as a role that can only read would try the write for ever.
const noteTimeout = 3 * time.Second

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
	prefix           *keyPrefix
	at               *timeFlag
	to               keyPrefix
	gzip, eachTenant bool
	keep             int
}

func newExport(g *globals) *cobra.Command {
	c := &exportCommand{}
	cmd := &cobra.Command{
		Use:   "export (FILE | - | --each-tenant DIRECTORY | --keep N DIRECTORY)",
		Short: "Write a consistent snapshot in etcd's format",
		Long: `Write a consistent snapshot in etcd's format, while apiservers run.

"spannerstore import" and "etcdutl snapshot restore" both accept the file, the
latter once it is uncompressed. It has the tenants' settings too. It is private
to its owner, and appears, or replaces FILE, only when it is complete. With - the
snapshot goes to standard output, and the report to standard error.

With --keep it is a scheduled backup. It writes into DIRECTORY under a name with
the time, reads that back, and only then deletes its own older exports there.`,
		Example: `  spannerstore export backup.db
  spannerstore export - --gzip | gcloud storage cp - gs://backups/cluster.db.gz

  # One cluster of several, as it was before a mistake
  spannerstore export before.db --prefix /staging --at 20m
  spannerstore export before.db --at 2026-03-01T09:30:00Z

  # A tenant for an etcd of its own, and every tenant in a file of its own
  spannerstore export blue.db --tenant blue --to /registry
  spannerstore export --each-tenant backups --gzip

  # From a timer: the newest 48, each verified
  spannerstore export /backups --keep 48 --gzip`,
		Args:    takes(1, 1),
		PreRunE: c.checkArguments,
	}
	c.prefix = addPrefix(cmd, allClusters)
	c.at = addTimeFlag(cmd, "at", "read the past, within version retention")
	cmd.Flags().BoolVar(&c.gzip, "gzip", false, "compress the snapshot, which is the default if FILE ends in .gz")
	cmd.Flags().Var(&c.to, "to", "write the keys under this prefix in place of --prefix, which then defaults to /registry, or to the tenant's")
	cmd.Flags().BoolVar(&c.eachTenant, "each-tenant", false, "write NAME.db for each tenant into a directory")
	cmd.Flags().IntVar(&c.keep, "keep", 0, "write into a directory, verify the export, and keep only this many of them")
	cmd.MarkFlagsMutuallyExclusive("keep", "at")
	for _, other := range []string{"prefix", tenantFlag, "to"} {
		cmd.MarkFlagsMutuallyExclusive("each-tenant", other)
	}
	run := g.runs(cmd, c.run).RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		err := run(cmd, args)
		if err != nil && args[0] == "-" {
			// The other end of a pipe sees only the end of its input, and stores what it has.
			return fmt.Errorf("%w; no whole snapshot was written to standard output", err)
		}
		return err
	}
	return cmd
}

func (c *exportCommand) checkArguments(cmd *cobra.Command, args []string) error {
	path := args[0]
	if !cmd.Flags().Changed("gzip") {
		c.gzip = strings.EqualFold(filepath.Ext(path), ".gz")
	}
	switch {
	case strings.Contains(path, "://"):
		return fmt.Errorf("%s is a URL; pipe the snapshot into the bucket's own tool, as in `spannerstore export - --gzip | gcloud storage cp - URL`", path)
	case cmd.Flags().Changed("keep") && c.keep < 1:
		return errors.New("--keep must be at least 1")
	case (path == "-" || isFile(path)) && (c.eachTenant || c.keep > 0):
		return errors.New("--each-tenant and --keep write several files; name a directory")
	case path == "-" && isTerminal(cmd.OutOrStdout()):
		return errors.New("standard output is a terminal; pipe the snapshot into another command, or name a file")
	}
	if c.to != "" && !cmd.Flags().Changed("prefix") {
		*c.prefix = defaultCluster
	}
	return nil
}

func (c *exportCommand) run(s session, args []string) (report, error) {
	options := transfer.ExportOptions{To: c.to.String(), At: c.at.resolve(s.database.Now().Time()), Gzip: c.gzip, Verify: c.keep > 0, Progress: s.progress}
	found, err := locate(s.Command, s.database, *c.prefix, c.to == "")
	if err != nil {
		return nil, err
	}
	options.Prefix = found.prefix.String()
	if !s.Flags().Changed("prefix") {
		options.Tenant = found.tenant
	}
	if c.keep == 0 {
		return nil, c.write(s, args[0], options)
	}
	return nil, c.writeInSeries(s, args[0], options)
}

func (c *exportCommand) writeInSeries(s session, directory string, options transfer.ExportOptions) error {
	if err := os.MkdirAll(directory, 0o700); err != nil {
		return err
	}
	series := transfer.NewSeries(directory, s.database.Database(), fmt.Sprintf("%q %q %t", options.Prefix, options.To, c.eachTenant))
	path := series.Path(s.database.Now().Time())
	if !c.eachTenant {
		path += extension(options)
	}
	if err := c.write(s, path, options); err != nil {
		return errors.Join(err, series.TrimFailed(path))
	}
	deleted, err := series.Trim(c.keep, path)
	for _, old := range deleted {
		s.tell("Deleted %s.", old)
	}
	return err
}

func extension(options transfer.ExportOptions) string {
	if options.Gzip {
		return ".db.gz"
	}
	return ".db"
}

// write makes one whole export, and notes its time in the database, for `status`.
func (c *exportCommand) write(s session, path string, options transfer.ExportOptions) (err error) {
	taken := options.At
	if taken.IsZero() {
		taken = s.database.Now().Time()
	}
	if c.eachTenant {
		err = s.exportEach(path, options)
	} else {
		taken, err = s.export(path, options)
	}
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(s.Context(), noteTimeout)
	defer cancel()
	if err := s.database.NoteExport(ctx, options.Prefix, lastRevisionAt(taken)); err != nil {
		s.tell("Note: the export is complete, but `spannerstore status` will not show it, as its time could not be written to the database.")
	}
	return nil
}

// export writes one snapshot, prints its report, and returns the time that it was taken.
func (s session) export(path string, options transfer.ExportOptions) (_ time.Time, err error) {
	started, done := time.Now(), exportReport{File: path, Prefix: options.Prefix}
	if path == "-" {
		stdout := s.OutOrStdout()
		s.SetOut(s.ErrOrStderr())
		done.ExportResult, err = transfer.ExportTo(s.Context(), s.database, stdout, options)
	} else {
		done.ExportResult, err = transfer.Export(s.Context(), s.database, path, options)
	}
	s.progress.End()
	if err != nil {
		return time.Time{}, err
	}
	for _, prefix := range done.LeftOut {
		s.tell("Warning: %s is left out, as an import or a drop of it is unfinished.", printable(prefix))
	}
	if len(done.Oversized) > 0 {
		s.tell("Warning: an etcd with default flags takes requests of 1.5 MiB, so it could not change or delete the %s below. "+
			"To restore into etcd, start it with --max-request-bytes=3145728.", countObjects(len(done.Oversized)))
	}
	for _, key := range done.Oversized {
		s.tell("  %s", printable(key))
	}
	done.Seconds = time.Since(started).Seconds()
	return done.Time, s.print(done)
}
