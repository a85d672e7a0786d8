package cli

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/kv"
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
	out    *output
	prefix *keyPrefix
	at     *timeFlag
	gzip   bool
}

func newExport(g *globals) *cobra.Command {
	c := &exportCommand{globals: g}
	cmd := &cobra.Command{
		Use:   "export (FILE | -)",
		Short: "Write a consistent snapshot in etcd's format",
		Long: `Write a consistent snapshot in etcd's format, while apiservers run.

"spannerstore import" and "etcdutl snapshot restore" both accept the file, the
latter once it is uncompressed. It is private to its owner, and appears, or
replaces FILE, only when it is complete. With - the snapshot goes to standard
output, and the report to standard error.`,
		Example: `  spannerstore export backup.db
  spannerstore export - --gzip | gcloud storage cp - gs://backups/cluster.db.gz

  # One cluster of several, as it was before a mistake
  spannerstore export before.db --prefix /staging --at 20m
  spannerstore export before.db --at 2026-03-01T09:30:00Z`,
		Args: takes(1, 1),
		RunE: c.run,
	}
	c.out = addOutput(cmd, formatText)
	c.prefix = addPrefix(cmd, allClusters)
	c.at = addTimeFlag(cmd, "at", "read the past, within version retention")
	cmd.Flags().BoolVar(&c.gzip, "gzip", false, "compress the snapshot, which is the default if FILE ends in .gz")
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
	case path != "-":
		return c.export(cmd, path, func(store *kv.Store, options transfer.ExportOptions) (transfer.ExportResult, error) {
			return transfer.Export(cmd.Context(), store, path, options)
		})
	case isTerminal(cmd.OutOrStdout()):
		return errors.New("standard output is a terminal; pipe the snapshot into another command, or name a file")
	}
	stdout := cmd.OutOrStdout()
	cmd.SetOut(cmd.ErrOrStderr())
	err := c.export(cmd, path, func(store *kv.Store, options transfer.ExportOptions) (transfer.ExportResult, error) {
		return transfer.ExportTo(cmd.Context(), store, stdout, options)
	})
	if err != nil {
		// The other end of a pipe sees only the end of its input, and stores what it has.
		return fmt.Errorf("%w; no whole snapshot was written to standard output", err)
	}
	return nil
}

func (c *exportCommand) export(cmd *cobra.Command, path string, write func(*kv.Store, transfer.ExportOptions) (transfer.ExportResult, error)) error {
	return c.withStore(cmd.Context(), func(store *kv.Store) error {
		started := time.Now()
		state, err := store.Heads(cmd.Context())
		if err != nil {
			return err
		}
		progress := newProgress(cmd.ErrOrStderr())
		result, err := write(store, transfer.ExportOptions{Prefix: c.prefix.String(), At: c.at.resolve(state.ReadAt.Time()), Gzip: c.gzip, Progress: progress})
		progress.End()
		if err != nil {
			return err
		}
		if len(result.Oversized) > 0 {
			cmd.PrintErrf("Warning: an etcd with default flags takes requests of 1.5 MiB, so it could not change or delete the %s below. "+
				"To restore into etcd, start it with --max-request-bytes=3145728.\n", english.Plural(len(result.Oversized), "object", ""))
		}
		for _, key := range result.Oversized {
			cmd.PrintErrln(" ", printable(key))
		}
		return c.out.print(cmd, exportReport{result, path, c.prefix.String(), time.Since(started).Seconds()})
	})
}
