package cli

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/table"
)

type resourceReport struct {
	Resource  string `json:"resource"`
	KeyPrefix string `json:"keyPrefix"`
}

func (r resourceReport) text() string { return printable(r.Resource) + "\n" }

type keyReport struct {
	Key string `json:"key"`
	moment
	Bytes      int             `json:"bytes"`
	Encoding   stored.Encoding `json:"encoding"`
	Encryption string          `json:"encryption,omitempty"`
	Expires    time.Time       `json:"expires,omitzero"`
}

// describeKey takes the time of the file that the row is from, if it has one.
func describeKey(row table.Row, takenAt time.Time) keyReport {
	r := keyReport{
		Key: row.Key, moment: momentOf(row.Revision), Bytes: len(row.Value),
		Encoding: stored.EncodingOf(row.Value), Encryption: stored.Encryption(row.Value),
	}
	switch {
	case row.TTL > 0 && !takenAt.IsZero():
		r.Expires = takenAt.Add(row.TTL)
	case row.TTL > 0 && !r.Time.IsZero():
		r.Expires = row.Deadline().Time()
	}
	return r
}

// text has columns of fixed width, so that lines can be printed as they are read.
func (r keyReport) text() string {
	written := "-"
	if !r.Time.IsZero() {
		written = r.Time.Format(time.RFC3339)
	}
	return fmt.Sprintf("%-20s  %8d  %-9s  %s\n", written, r.Bytes, r.Encoding, printable(r.Key))
}

func newLs(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ls [RESOURCE | /KEY-PREFIX]",
		Short: "List a cluster's resources, or a resource's keys",
		Long: `List a cluster's resources, or a resource's keys.

Each key comes with the time of its last write, its size in bytes and its encoding.`,
		Example: `  spannerstore ls
  spannerstore ls pods -n kube-system
  spannerstore ls /registry/masterleases/
  spannerstore ls deploy -n shop --at 20m
  spannerstore ls secrets --from backup.db.gz

  # Which key encrypts each Secret
  spannerstore ls secrets -o json | jq -r '.encryption + " " + .key'`,
		Args: takes(0, 1),
	}
	out := addOutput(cmd, formatText)
	selector := addListSelector(cmd, g)
	selector.from = addTimeFlag(cmd, "at", "read the past")
	selector.addFrom(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return selector.withSelection(cmd, args, func(selected *objects.Selection) error { return list(cmd, out, selected) })
	}
	return cmd
}

func list(cmd *cobra.Command, out *output, selected *objects.Selection) error {
	err := selected.AsPrefix()
	if err != nil {
		return err
	}
	if len(selected.Args) > 0 {
		err = selected.Rows(cmd.Context(), warnLeftOut(cmd), func(row table.Row) error { return out.print(cmd, describeKey(row, selected.FileTime)) })
	} else {
		err = listResources(cmd, out, selected)
	}
	if err == nil && out.printed == 0 {
		cmd.PrintErrln("There are no keys under " + printable(selected.Start))
	}
	return err
}

func listResources(cmd *cobra.Command, out *output, selected *objects.Selection) error {
	resources, err := selected.Resources(cmd.Context())
	for _, resource := range resources {
		if err := out.print(cmd, resourceReport{resource.Name, selected.Prefix + resource.Path}); err != nil {
			return err
		}
	}
	return err
}

func warnLeftOut(cmd *cobra.Command) func(key string, why error) {
	return func(key string, why error) { cmd.PrintErrf("Warning: %s is left out: %v.\n", printable(key), why) }
}
