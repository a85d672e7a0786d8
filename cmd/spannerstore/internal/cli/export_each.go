package cli

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

// exportEach writes a file for each tenant. One that fails does not keep the others from being saved.
func (c *exportCommand) exportEach(cmd *cobra.Command, database *engine.Engine, directory string) error {
	tenants, err := database.Tenants(cmd.Context())
	if err != nil {
		return err
	}
	if len(tenants) == 0 {
		return errors.New("the database has no tenants; export it without --each-tenant")
	}
	if err := os.MkdirAll(directory, 0o700); err != nil {
		return err
	}
	var failed []string
	for _, tenant := range tenants {
		if err := tenant.Unfinished(); err != nil {
			cmd.PrintErrf("Warning: %s is left out, as an import or a drop of it is unfinished.\n", tenant.TenantName())
			continue
		}
		path := filepath.Join(directory, tenant.TenantName()+".db")
		if c.gzip {
			path += ".gz"
		}
		switch err := c.export(cmd, database, tenant.Prefix, path); {
		case cmd.Context().Err() != nil:
			return err
		case errors.Is(err, transfer.ErrNothingToExport):
			if tenant.IsCluster() {
				cmd.PrintErrf("Warning: %s is left out, as it has no keys.\n", tenant.TenantName())
			}
		case err != nil:
			cmd.PrintErrf("Warning: %s is left out: %v.\n", tenant.TenantName(), err)
			failed = append(failed, tenant.TenantName())
		}
	}
	if len(failed) > 0 {
		return fmt.Errorf("these tenants were not exported: %s", strings.Join(failed, ", "))
	}
	return nil
}
