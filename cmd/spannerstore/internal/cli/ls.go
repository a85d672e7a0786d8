package cli

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/kv"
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

func describeKey(row table.Row) keyReport {
	r := keyReport{
		Key: row.Key, moment: momentOf(row.Revision), Bytes: len(row.Value),
		Encoding: stored.EncodingOf(row.Value), Encryption: stored.Encryption(row.Value),
	}
	if row.TTL > 0 {
		r.Expires = row.Deadline().Time()
	}
	return r
}

// text has columns of fixed width, so that lines can be printed as they are read.
func (r keyReport) text() string {
	return fmt.Sprintf("%s  %8d  %-9s  %s\n", r.Time.Format(time.RFC3339), r.Bytes, r.Encoding, printable(r.Key))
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

  # Which key encrypts each Secret
  spannerstore ls secrets -o json | jq -r '.encryption + " " + .key'`,
		Args: takes(0, 1),
	}
	out := addOutput(cmd, formatText)
	selector := addSelector(cmd, g)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx := cmd.Context()
		return g.withStore(ctx, func(store *kv.Store) error {
			database, err := store.Latest(ctx)
			if err != nil {
				return err
			}
			start, err := selector.keysOf(ctx, database, args)
			if err != nil {
				return err
			}
			found := false
			emit := func(r report) error {
				found = true
				return out.print(cmd, r)
			}
			if len(args) > 0 {
				err = database.Each(ctx, table.Prefix(start), func(row table.Row) error { return emit(describeKey(row)) })
			} else {
				var resources []storedResource
				resources, err = storedResources(ctx, database, start)
				for i := 0; i < len(resources) && err == nil; i++ {
					err = emit(resourceReport{resources[i].Name, start + resources[i].Path})
				}
			}
			if err == nil && !found {
				cmd.PrintErrln("There are no keys under " + start)
			}
			return err
		})
	}
	return cmd
}
