package engine

import (
	"context"
	"encoding/json"
	"strings"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// exportNote is the row that an export leaves. Its JSON is part of the stored format.
type exportNote struct {
	// At is the moment that was exported.
	At revision.Revision `json:"at,string"`
}

// exportedAt takes a damaged row for none.
func exportedAt(row table.Row) revision.Revision {
	var note exportNote
	if err := json.Unmarshal(row.Value, &note); err != nil {
		return 0
	}
	return note.At
}

// NoteExport stores that a complete export has a prefix as it was at a revision, unless one has it as it was later.
func (e *Engine) NoteExport(ctx context.Context, prefix string, at revision.Revision) error {
	write := table.Write{Key: table.ExportPrefix + prefix}
	write.Value, _ = json.Marshal(exportNote{at}) // It has only a number.
	for {
		result, err := e.write(ctx, write)
		switch {
		case err != nil, result.Applied:
			return err
		case result.Current == nil:
			write.Expect = table.Absent
		case exportedAt(*result.Current) >= at:
			return nil
		default:
			write.Expect = result.Current.Revision
		}
	}
}

// Export is the last complete one of a prefix.
type Export struct {
	Prefix string
	// At is the moment that was exported, and Noted the write that says so.
	At, Noted revision.Revision
}

// Exports returns those that have been noted.
func (e *Engine) Exports(ctx context.Context) (exports []Export, _ error) {
	heads, err := e.store.Heads(ctx, table.Prefix(table.ExportPrefix))
	if err != nil {
		return nil, err
	}
	for _, row := range heads.Rows {
		if prefix, isNote := strings.CutPrefix(row.Key, table.ExportPrefix); isNote {
			exports = append(exports, Export{prefix, exportedAt(row), row.Revision})
		}
	}
	return exports, nil
}

// Has reports whether an export has all of a prefix, in its present life.
func (x Export) Has(i *Inspection) bool {
	return strings.HasPrefix(i.Prefix, x.Prefix) && x.At >= i.Earliest()
}
