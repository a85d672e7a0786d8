package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/past"
	"github.com/spannerstore/spannerstore/internal/table"
)

type removalReport struct {
	Deleted string `json:"deleted"`
	moment
}

func (r removalReport) text() string {
	return fmt.Sprintf("Deleted %s at revision %d.\n", printable(r.Deleted), r.Revision)
}

func newRm(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rm (RESOURCE NAME | /KEY)",
		Short: "Delete one object, past the apiserver",
		Long: `Delete one object, past the apiserver: no finalizer, admission or audit applies.

It is for an object that kubectl cannot delete. Watchers see the deletion.`,
		Example: `  spannerstore rm pods stuck -n jobs
  spannerstore rm /registry/secrets/default/lost-key --yes`,
		Args: takes(1, 2),
	}
	out := addOutput(cmd, formatText)
	selector := addSelector(cmd, g)
	yes := cmd.Flags().BoolP("yes", "y", false, "do not ask first")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return selector.withHistory(cmd.Context(), args, func(store *kv.Store, history *past.History, named target) error {
			row, err := selector.object(cmd.Context(), history, named)
			if err != nil {
				return err
			}
			if !*yes && !confirm(cmd, "Delete "+printable(row.Key)+", skipping its finalizers?") {
				return errors.New("nothing was deleted; answer y, or pass --yes")
			}
			removal, err := remove(cmd.Context(), store, row)
			if err != nil {
				return err
			}
			return out.print(cmd, removal)
		})
	}
	return cmd
}

func confirm(cmd *cobra.Command, question string) bool {
	// No context ends a read of the terminal, so Ctrl-C has to end the process.
	signal.Reset(os.Interrupt, syscall.SIGTERM)
	cmd.PrintErr(question, " [y/N] ")
	answer, _ := bufio.NewReader(cmd.InOrStdin()).ReadString('\n') // Input may end without a newline.
	answer = strings.ToLower(strings.TrimSpace(answer))
	return answer == "y" || answer == "yes"
}

// remove deletes the version of the object that the user was asked about, and no other.
func remove(ctx context.Context, store *kv.Store, row *table.Row) (removalReport, error) {
	// Like a server's, this commit could otherwise hide that the database was restored.
	if err := maintain.PrepareToWrite(ctx, store); err != nil {
		return removalReport{}, err
	}
	result, err := store.Write(ctx, kv.Write{Key: row.Key, Expect: row.Revision, Delete: true})
	if err != nil {
		return removalReport{}, err
	}
	if !result.Applied {
		return removalReport{}, fmt.Errorf("%s has changed since it was read, so nothing was deleted; look at it, and run rm again", printable(row.Key))
	}
	return removalReport{row.Key, momentOf(result.Revision)}, nil
}
