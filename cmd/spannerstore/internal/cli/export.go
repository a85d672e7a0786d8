package cli

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/prometheus/common/model"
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
	return fmt.Sprintf("Exported %d objects (%s) under %s to %s in %.1f s.\n", r.Objects, byteSize(r.Bytes), r.Prefix, r.File, r.Seconds) +
		columns(
			"Checksum:\t"+r.Checksum,
			"As of:\t"+r.Time.Format(time.RFC3339Nano),
			fmt.Sprintf("Revision in etcd:\t%d", r.EtcdRevision))
}

func newExport(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "export FILE",
		Short: "Write a consistent snapshot in etcd's format",
		Long: `Write a consistent snapshot in etcd's format, while apiservers run.

"spannerstore import" and "etcdutl snapshot restore" both accept the file. It is
private to its owner, and appears, or replaces FILE, only when it is complete.`,
		Example: `  spannerstore export backup.db

  # One cluster of several, as it was before a mistake
  spannerstore export before.db --prefix /staging --at 20m
  spannerstore export before.db --at 2026-03-01T09:30:00Z`,
		Args: takes(1, 1),
	}
	out := addOutput(cmd, formatText)
	prefix := addPrefix(cmd, allClusters)
	var at pastTime
	cmd.Flags().Var(&at, "at", "read the past, within version retention: a time with its zone, or how long ago")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if args[0] == "-" {
			return errors.New("a snapshot cannot be written to standard output; name a file")
		}
		return g.withStore(cmd.Context(), func(store *kv.Store) error {
			started := time.Now()
			state, err := store.Heads(cmd.Context())
			if err != nil {
				return err
			}
			progress := newProgress(cmd.ErrOrStderr())
			result, err := transfer.Export(cmd.Context(), store, args[0],
				transfer.ExportOptions{Prefix: prefix.String(), At: at.resolve(state.ReadAt.Time()), Progress: progress})
			progress.End()
			if err != nil {
				return err
			}
			return out.print(cmd, exportReport{result, args[0], prefix.String(), time.Since(started).Seconds()})
		})
	}
	return cmd
}

// pastTime is the --at flag. At most one of its fields is set.
type pastTime struct {
	instant time.Time
	ago     time.Duration
}

// timeLayouts are RFC 3339, and what date, Go and Spanner's console print. All
// have a zone: a guess would export the wrong hour without a sign.
var timeLayouts = []string{
	time.RFC3339, "2006-01-02 15:04:05Z07:00", "2006-01-02T15:04Z07:00", "2006-01-02T15:04:05Z0700",
	"2006-01-02 15:04:05 Z0700", "2006-01-02 15:04:05 UTC", "2006-01-02 15:04:05 Z0700 UTC",
}

func (p *pastTime) Type() string   { return "time" }
func (p *pastTime) String() string { return "" }

func (p *pastTime) Set(text string) error {
	text = strings.TrimSpace(text)
	for _, layout := range timeLayouts {
		if instant, err := time.Parse(layout, strings.ToUpper(text)); err == nil && !instant.IsZero() {
			*p = pastTime{instant: instant}
			return nil
		}
	}
	ago, err := model.ParseDuration(strings.TrimPrefix(strings.TrimSuffix(text, " ago"), "-"))
	if err != nil {
		return errors.New("give a time with its zone, such as 2026-03-01T09:30:00Z, or how long ago, such as 20m")
	}
	*p = pastTime{ago: time.Duration(ago)}
	return nil
}

// resolve returns the zero time if the flag was not given.
func (p *pastTime) resolve(now time.Time) time.Time {
	if p.ago > 0 {
		return now.Add(-p.ago)
	}
	return p.instant
}
