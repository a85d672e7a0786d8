package cli

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

// exportEach writes a file for each tenant. One that fails does not keep the others from being saved.
func (s session) exportEach(directory string, options transfer.ExportOptions) error {
	names, other, err := transfer.TenantNames(s.Context(), s.database, options.At)
	if err != nil {
		return err
	}
	if len(names) == 0 {
		return errors.New("the database has no tenants; export it without --each-tenant")
	}
	if err := transfer.BeginDirectory(directory); err != nil {
		return err
	}
	written := map[string]time.Time{}
	var failed []string
	for _, name := range names {
		path := filepath.Join(directory, name+extension(options))
		options.Prefix = table.TenantPrefix(name)
		switch taken, err := s.export(path, options); {
		case err == nil:
			written[filepath.Base(path)] = taken
		case s.Context().Err() != nil:
			return err
		case errors.As(err, new(*engine.ClosedError)) && errors.Is(err, transfer.ErrNothingToExport):
			s.tell("Warning: %s is left out, as an import or a drop of it is unfinished.", name)
		case errors.Is(err, transfer.ErrNothingToExport):
			s.tell("Note: %s has no keys, so it gets no file.", name)
		default:
			s.tell("Warning: %s is left out: %v.", name, err)
			failed = append(failed, name)
		}
	}
	switch {
	case len(failed) > 0:
		return fmt.Errorf("these tenants were not exported: %s", strings.Join(failed, ", "))
	case other != "":
		return fmt.Errorf("every tenant was exported, but no file has %s, which is no tenant's key; export the whole database too", printable(other))
	default:
		return transfer.FinishDirectory(s.Context(), s.database, directory, written, options.At)
	}
}
