package engine

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Earlier releases had no records. They marked unfinished work with system rows, and
// left a floor or a reset after an import. This file reads those as records.

const (
	legacyResetReason = "an import into "
	// legacyBusyFor is how long after a busy marker its owner's last write can arrive.
	legacyBusyFor = 20 * time.Second
)

// legacyMarker is stored as the prefix, the checksum and this JSON, on a line each.
// The oldest have no JSON, and so no owner.
type legacyMarker struct {
	Owner    string `json:"owner"`
	Dropping bool   `json:"dropping,omitzero"`
	// Busy means that writes may be in flight, which no guard would stop.
	Busy bool `json:"busy,omitzero"`
	Notes

	row table.Row
}

func addLegacy(found map[string]Record, rows []table.Row, heads *kv.Heads) {
	recordAt := func(prefix string) Record {
		r := found[prefix]
		r.Prefix, r.State = prefix, cmp.Or(r.State, Vacant)
		return r
	}
	raise := func(prefix string, began revision.Revision) {
		r := recordAt(prefix)
		r.Began = max(r.Began, began)
		found[prefix] = r
	}
	for _, row := range rows {
		if prefix, isFloor := strings.CutPrefix(row.Key, table.LegacyFloorPrefix); isFloor {
			raise(prefix, row.Revision)
		}
	}
	if prefix, imported := strings.CutPrefix(heads.ResetReason, legacyResetReason); imported {
		raise(prefix, heads.Reset)
	}
	for _, row := range heads.LegacyMarkers {
		prefix, rest, _ := strings.Cut(string(row.Value), "\n")
		checksum, details, _ := strings.Cut(rest, "\n")
		r := recordAt(prefix)
		r.legacy = &legacyMarker{Notes: Notes{Checksum: checksum}, row: row}
		_ = json.Unmarshal([]byte(details), r.legacy) // The oldest have none.
		r.legacy.NoLedger = r.legacy.Owner == ""
		if r.Owner == "" {
			r.State, r.Owner, r.Notes = Importing, r.legacy.Owner, r.legacy.Notes
		}
		if r.legacy.Dropping {
			r.State = Dropping
		}
		found[prefix] = r
	}
}

// busyFor returns how long from now a write of the marker's owner can still arrive.
func (m *legacyMarker) busyFor(now revision.Timestamp) time.Duration {
	if !m.Busy {
		return 0
	}
	return m.row.Revision.Timestamp().Add(legacyBusyFor).Sub(now)
}

// marker returns the row that keeps servers of the previous release away from r's work.
func (r Record) marker() kv.Write {
	details, _ := json.Marshal(legacyMarker{Owner: r.Owner, Dropping: r.State == Dropping, Notes: Notes{From: r.From}}) // It has only text.
	return kv.Write{Key: table.MarkerPrefix + r.Prefix, Expect: kv.AnyRevision, Value: fmt.Appendf(nil, "%s\n\n%s", r.Prefix, details)}
}
