package engine

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/spannerstore/spannerstore/internal/table"
)

// The releases 06e2949 and 7ce1a5f had no records, and stored these instead.
const (
	// oldFloor and a prefix name a row whose revision is that of the last import there.
	oldFloor = "\x00floor:"
	// oldWork, alone or before a prefix, names the row of an unfinished import or drop.
	oldWork = "\x00import"
	// oldReset and a prefix are the reason of a reset that ended an import.
	oldReset = "an import into "
)

// migrate turns those rows into records. It writes nothing to a database that has none.
func (e *Engine) migrate(ctx context.Context) error {
	heads, err := e.store.Heads(ctx, table.Prefix(oldFloor), table.Single(oldWork), table.Prefix(oldWork+"/"))
	if err != nil {
		return err
	}
	if prefix, imported := strings.CutPrefix(heads.ResetReason, oldReset); imported {
		if err := e.migrateRow(ctx, table.ResetKey, prefix, importedEarlier{at: heads.Reset}); err != nil {
			return err
		}
	}
	for _, row := range heads.Rows {
		prefix, happened := decodeOldRow(row)
		if err := e.migrateRow(ctx, row.Key, prefix, happened); err != nil {
			return err
		}
		if _, err := e.write(ctx, table.Write{Key: row.Key, Expect: row.Revision, Delete: true}); err != nil {
			return errNotMigrated(err)
		}
	}
	return nil
}

func decodeOldRow(row table.Row) (prefix string, happened event) {
	if prefix, isFloor := strings.CutPrefix(row.Key, oldFloor); isFloor {
		return prefix, importedEarlier{at: row.Revision}
	}
	// The value has three lines: the prefix, the checksum and JSON. The first release wrote no JSON.
	prefix, rest, _ := strings.Cut(string(row.Value), "\n")
	checksum, text, _ := strings.Cut(rest, "\n")
	details := struct {
		Dropping bool `json:"dropping"`
		Notes
	}{Notes: Notes{Checksum: checksum}}
	details.NoLedger = json.Unmarshal([]byte(text), &details) != nil
	if details.Dropping {
		return prefix, begunEarlier{work: Dropping}
	}
	return prefix, begunEarlier{work: Importing, notes: details.Notes}
}

// migrateRow reads the record before it looks for the old row. So if another process has
// migrated that and finished the work, either the row is gone or the record's write conflicts.
func (e *Engine) migrateRow(ctx context.Context, key, prefix string, happened event) error {
	for {
		found, err := e.Inspect(ctx, prefix)
		if err != nil {
			return err
		}
		if row, err := e.store.Get(ctx, key); row == nil {
			return err
		}
		after, err := next(found.Record(), happened)
		if err != nil {
			return errNotMigrated(err)
		}
		if _, err := e.replaceRecord(ctx, found.Record(), after); !errors.Is(err, errRecordChanged) {
			return errNotMigrated(err)
		}
	}
}

func errNotMigrated(cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("the database has rows of an earlier release, which must be rewritten once; run `spannerstore init` with a role that can write: %w", cause)
}
