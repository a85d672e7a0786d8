package cli

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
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
	written := "-"
	if r.Revision != 0 {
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

  # Which key encrypts each Secret
  spannerstore ls secrets -o json | jq -r '.encryption + " " + .key'`,
		Args: takes(0, 1),
	}
	out := addOutput(cmd, formatText)
	selector := addListSelector(cmd, g)
	selector.from = addTimeFlag(cmd, "at", "read the past")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return selector.withTarget(cmd, args, func(cluster *engine.Inspection, named target) error {
			past := cluster.Past
			start, err := selector.listed(named)
			if err != nil {
				return err
			}
			found := false
			emit := func(r report) error {
				found = true
				return out.print(cmd, r)
			}
			if len(args) > 0 {
				err = selector.eachRow(cmd, past, start, func(row table.Row) error { return emit(describeKey(row)) })
			} else {
				err = selector.eachResource(cmd, past, func(r stored.Resource) error { return emit(resourceReport{r.Name, start + r.Path}) })
			}
			if err == nil && !found {
				cmd.PrintErrln("There are no keys under " + printable(start))
			}
			return err
		})
	}
	return cmd
}

// eachRow visits the rows under start, and warns of those whose past is unknown.
func (s *selector) eachRow(cmd *cobra.Command, past *history.Past, start string, visit func(table.Row) error) error {
	keys := table.Prefix(start)
	state, err := s.stateOf(cmd.Context(), past, keys.Contains)
	if err != nil {
		return err
	}
	defer state.Close()
	for row, err := range state.Rows(cmd.Context(), keys) {
		if err != nil {
			return err
		}
		if row.Unknown {
			cmd.PrintErrf("Warning: %s is left out: %v.\n", printable(row.Key), errEditedWithSQL)
		} else if err := visit(row.Row); err != nil {
			return err
		}
	}
	return nil
}

func (s *selector) eachResource(cmd *cobra.Command, past *history.Past, visit func(stored.Resource) error) error {
	prefix := s.prefix.String()
	if !s.from.given() {
		resources, err := storedResources(cmd.Context(), past.Present, prefix)
		for i := 0; i < len(resources) && err == nil; i++ {
			err = visit(resources[i].Resource)
		}
		return err
	}
	var last stored.Resource
	return s.eachRow(cmd, past, prefix, func(row table.Row) error {
		if strings.HasPrefix(row.Key, prefix+last.Path+"/") {
			return nil
		}
		last = stored.ResourceOfRow(prefix, row.Key, row.Value)
		return visit(last)
	})
}
