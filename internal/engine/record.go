package engine

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// State says what may be done under a prefix.
//
//	vacant, dropped ── a client's write ──▶ serving ──▶ dropping ──▶ dropped
//	any of those ──▶ importing ──▶ serving, or vacant if it is aborted
//	dropped ── a restore ──▶ serving
type State string

// The states.
const (
	// Vacant is no cluster. Its record only keeps a floor.
	Vacant    State = "vacant"
	Importing State = "importing"
	Serving   State = "serving"
	Dropping  State = "dropping"
	// Dropped is empty to clients. An operator can still undo the drop.
	Dropped State = "dropped"
)

// beginsHere, as a record's Began, stands for the revision of the write that stores it.
const beginsHere revision.Revision = -1

// Record is the row that says what a key prefix is. Keys under no record are served.
// Its JSON is part of the stored format.
type Record struct {
	// Prefix starts and ends with a slash.
	Prefix string `json:"-"`
	State  State  `json:"state"`
	// Began is the revision at which this life of the prefix began, or zero for the first.
	Began revision.Revision `json:"began,string,omitzero"`
	// Tenant means that a certificate gave the prefix, so the apiservers' own may be longer.
	Tenant bool `json:"tenant,omitzero"`
	Settings
	// Owner is new each time that a command claims unfinished work.
	Owner string `json:"owner,omitzero"`
	Notes

	// written is the revision of the row, or zero if there is none.
	written revision.Revision
	// legacy is nil unless an earlier release has marked the prefix.
	legacy *legacyMarker
}

// Notes are what an import needs in order to resume.
type Notes struct {
	// From is the prefix of the keys in the source.
	From string `json:"from,omitzero"`
	// Checksum identifies a source that is not followed.
	Checksum string `json:"checksum,omitzero"`
	// Follow is how far a followed source has been mirrored.
	Follow json.RawMessage `json:"follow,omitzero"`
	// CloneOf is the tenant that is the source, if one is.
	CloneOf string `json:"cloneOf,omitzero"`
	// NoLedger means that the import was begun by a release that kept none.
	NoLedger bool `json:"noLedger,omitzero"`
}

func (r Record) keys() table.Range { return table.Prefix(r.Prefix) }

// IsCluster reports whether the prefix is in use.
func (r Record) IsCluster() bool { return r.State != Vacant && r.State != Dropped }

// Unfinished returns an *UnfinishedError if the record keeps clients away. So does
// a state that only a later release knows.
func (r Record) Unfinished() error {
	if r.State == Serving || !r.IsCluster() {
		return nil
	}
	return &UnfinishedError{r}
}

// floor returns the revision before which clients may see nothing under the prefix.
func (r Record) floor() revision.Revision {
	if r.State == Dropped {
		return r.written
	}
	return r.Began
}

// UnfinishedError refuses keys that an import or a drop is at work on, and says how to end that.
type UnfinishedError struct{ Record }

func (e *UnfinishedError) Error() string {
	switch e.State {
	case Dropping:
		return fmt.Sprintf("a drop of %s is unfinished; finish it with `spannerstore drop --prefix %[1]s`", e.Prefix)
	case Importing:
		if e.Tenant {
			return e.explainTenantsImport()
		}
		flags := "--prefix " + e.Prefix
		if e.From != "" && e.From != e.Prefix {
			flags = "--prefix " + e.From + " --to " + e.Prefix
		}
		return fmt.Sprintf("an import into %s is unfinished; run `spannerstore import` again to finish it with %s, "+
			"or remove it with `spannerstore import --abort --prefix %[1]s`", e.Prefix, flags)
	default:
		return fmt.Sprintf("%s is in the state %q, which only a later release of spannerstore knows", e.Prefix, e.State)
	}
}

func (e *UnfinishedError) explainTenantsImport() string {
	again := "spannerstore import` again with --tenant " + e.TenantName()
	if e.CloneOf != "" {
		again = fmt.Sprintf("spannerstore tenant clone %s %s` again", e.CloneOf, e.TenantName())
	}
	return fmt.Sprintf("an import into %s is unfinished; run `%s to finish it, or remove it with `spannerstore import --abort --prefix %[1]s`", e.Prefix, again)
}

// decodeRecord takes a row that was damaged by an external write for a floor, which the next client's write replaces.
func decodeRecord(row table.Row) Record {
	var r Record
	if err := json.Unmarshal(row.Value, &r); err != nil || r.State == "" {
		r = Record{State: Vacant, Began: beginsHere}
	}
	r.Prefix, r.written = strings.TrimPrefix(row.Key, table.RecordPrefix), row.Revision
	if r.Began == beginsHere {
		r.Began = row.Revision
	}
	return r
}

// replacing returns the write that stores r, if its row is still the one that was read.
func (r Record) replacing() kv.Write {
	value, _ := json.Marshal(r) // Only Follow could fail, and it came from a decoder or an encoder.
	return kv.Write{Key: table.RecordPrefix + r.Prefix, Expect: r.written, Value: value}
}
