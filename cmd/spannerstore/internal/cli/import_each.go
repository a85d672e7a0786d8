package cli

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

func warnIfUnlisted(cmd *cobra.Command, directory transfer.Directory, path string) {
	if directory.Unlisted {
		cmd.PrintErrf("Warning: %s has no %s, so nothing tells whether it has every tenant.\n", path, transfer.TenantListName)
	}
}

// importEach is the reverse of exportEach. A tenant that fails does not keep the others from coming back.
func (c *importCommand) importEach(s session, path string, options transfer.ImportOptions) error {
	directory, err := transfer.ReadDirectory(path)
	if err != nil {
		return err
	}
	warnIfUnlisted(s.Command, directory, path)
	if directory.Incomplete != nil {
		s.tell("Warning: %v.", directory.Incomplete)
	}
	// These come first, so that no dropped or suspended tenant is open while the others are imported.
	taken, err := directory.ImportRecords(s.Context(), s.database, c.dryRun)
	for _, saved := range taken {
		s.tell("Note: %s has no file, so it gets only its state and its settings.", printable(saved.Prefix))
	}
	if err != nil {
		return err
	}
	var failed []string
	for _, file := range directory.Files {
		err := c.importTenant(s, file, options)
		if s.Context().Err() != nil {
			return cmp.Or(err, s.Context().Err())
		}
		if err != nil {
			s.tell("Warning: %s is not imported: %v.", file.Tenant, err)
			failed = append(failed, file.Tenant)
		}
	}
	if failed != nil {
		err = fmt.Errorf("these tenants were not imported: %s; the same command tries them again", strings.Join(failed, ", "))
	}
	return errors.Join(err, directory.Incomplete)
}

func (c *importCommand) importTenant(s session, from transfer.TenantFile, options transfer.ImportOptions) error {
	file, err := openFile(s.Command, from.Path, s.progress)
	if err != nil {
		return err
	}
	defer file.Close()
	backup, err := transfer.NewBackup(file)
	if err != nil {
		return err
	}
	if err := from.Check(backup); err != nil {
		return err
	}
	// A cluster that was no tenant's goes back as it was stored.
	if len(backup.Tenants()) > 0 || !backup.Has(table.TenantPrefix(from.Tenant)) {
		options.Tenant = from.Tenant
	}
	done, err := c.importFrom(s, file, options)
	s.progress.End()
	if err != nil {
		return err
	}
	return s.print(done)
}
