package cli

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

// exportEach writes a file for each tenant. One that fails does not keep the others from being saved.
func (c *exportCommand) exportEach(cmd *cobra.Command, database *engine.Engine, directory string) error {
	at, err := c.time(cmd, database)
	if err != nil {
		return err
	}
	names, other, err := transfer.TenantNames(cmd.Context(), database, at)
	if err != nil {
		return err
	}
	if len(names) == 0 {
		return errors.New("the database has no tenants; export it without --each-tenant")
	}
	if err := os.MkdirAll(directory, 0o700); err != nil {
		return err
	}
	var failed []string
	for _, name := range names {
		path := filepath.Join(directory, name+".db")
		if c.gzip {
			path += ".gz"
		}
		switch err := c.export(cmd, database, table.TenantPrefix(name), path); {
		case cmd.Context().Err() != nil:
			return err
		case errors.As(err, new(*engine.ClosedError)) && errors.Is(err, transfer.ErrNothingToExport):
			cmd.PrintErrf("Warning: %s is left out, as an import or a drop of it is unfinished.\n", name)
		case errors.Is(err, transfer.ErrNothingToExport):
			cmd.PrintErrf("Note: %s has no keys, so it gets no file.\n", name)
		case err != nil:
			cmd.PrintErrf("Warning: %s is left out: %v.\n", name, err)
			failed = append(failed, name)
		}
	}
	switch {
	case len(failed) > 0:
		return fmt.Errorf("these tenants were not exported: %s", strings.Join(failed, ", "))
	case other != "":
		return fmt.Errorf("every tenant was exported, but no file has %s, which is no tenant's key; export the whole database too", printable(other))
	default:
		return nil
	}
}
