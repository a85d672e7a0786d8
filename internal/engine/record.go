package engine

import (
	"encoding/json"
	"strings"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// State says what may be done under a prefix. life.go has the ways from one to another.
type State string

// The states. Clients are served only in the first two.
const (
	// Vacant is no cluster. Its record only keeps clients from the revisions before it.
	Vacant  State = "vacant"
	Serving State = "serving"

	Importing State = "importing"
	Dropping  State = "dropping"
	Dropped   State = "dropped"
	// Restoring is the undoing of a drop.
	Restoring State = "restoring"
	// Damaged is never stored. It stands for a row that cannot be decoded.
	Damaged State = "damaged"
)

// thisWrite, as one of a record's revisions, stands for that of the write which stores it.
const thisWrite revision.Revision = -1

// Record is the row that says what a key prefix is. Keys under no record are served.
// Its JSON is part of the stored format.
type Record struct {
	// Prefix starts and ends with a slash.
	Prefix string `json:"-"`
	State  State  `json:"state"`
	// Began is the revision at which this life of the prefix began, or zero for the first.
	Began revision.Revision `json:"began,string,omitzero"`
	// DroppedAt is when a drop began, until the prefix is opened again. It is zero if a
	// manager has emptied the tenant, or if the drop was an earlier release's.
	DroppedAt revision.Revision `json:"droppedAt,string,omitzero"`
	// RestoredAt is when a drop was last undone in this life. Clients see nothing from before.
	RestoredAt revision.Revision `json:"restoredAt,string,omitzero"`
	// Tenant means that a certificate gave the prefix, so the apiservers' own may be longer.
	Tenant bool `json:"tenant,omitzero"`
	Settings
	// Grant is stored within the access.
	Grant Grant `json:"-"`
	// Owner is new each time that a command claims unfinished work.
	Owner string `json:"owner,omitzero"`
	Notes
	// AwaitedAt is when a replica began to pass the prefix's calls on to an etcd. Until a new life, no client is served from Spanner.
	AwaitedAt revision.Revision `json:"awaitedAt,string,omitzero"`
	// Moved is set if a cutover began this life.
	Moved Moved `json:"moved,omitzero"`
	// GivenUp has the alarms of the last few cutovers that can no longer switch. Anyone may lift those, and no others.
	GivenUp []uint64 `json:"givenUp,omitzero"`

	// written is the revision of the row, or zero if there is none.
	written revision.Revision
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
	// NoLedger means that the import was begun by the first release, which did not list the rows that it wrote.
	NoLedger bool `json:"noLedger,omitzero"`
	// Cutover is how far the cutover that last claimed the import has come.
	Cutover CutoverStage `json:"cutover,omitzero"`
	// Alarm is the one with which that cutover closes the source, unless it has been given up.
	Alarm uint64 `json:"alarm,string,omitzero"`
	// AbortedAt is the revision that the last `cutover --abort` saw. It stops the cutovers that have claimed nothing yet.
	AbortedAt revision.Revision `json:"abortedAt,string,omitzero"`
}

// CutoverStage is a step of `spannerstore cutover`.
type CutoverStage string

// The stages.
const (
	// CatchingUp mirrors a source that is still open.
	CatchingUp CutoverStage = "catching up"
	// Closing is noted before the alarm is raised.
	Closing CutoverStage = "closing"
	// Abandoned leaves the import to whichever follower claims it.
	Abandoned CutoverStage = "given up"
)

// Moved describes the etcd that a cutover has closed.
type Moved struct {
	// Cluster is etcd's ID, and Revision its last one.
	Cluster  uint64 `json:"cluster,string"`
	Revision int64  `json:"revision,string"`
	Alarm    uint64 `json:"alarm,string"`
}

// IsFrom reports whether a cutover has closed the etcd with this ID.
func (m Moved) IsFrom(cluster uint64) bool { return m.Alarm != 0 && m.Cluster == cluster }

func (r Record) keys() table.Range { return table.Prefix(r.Prefix) }

// IsCluster reports whether the prefix is in use.
func (r Record) IsCluster() bool { return r.State != Vacant && r.State != Dropped }

// Closed returns a *ClosedError if the state keeps clients away. So does one that only a later release knows.
func (r Record) Closed() error {
	if r.State == Vacant || r.State == Serving {
		return nil
	}
	return &ClosedError{r}
}

// Unfinished is Closed, except that a finished drop needs nothing more done.
func (r Record) Unfinished() error {
	if r.State == Dropped {
		return nil
	}
	return r.Closed()
}

// Undoable reports whether a drop has begun here, and nothing else has used the prefix since.
func (r Record) Undoable() bool {
	if r.State != Dropping && r.State != Dropped && r.State != Restoring {
		return false
	}
	return r.DroppedAt == 0 || r.DroppedAt > r.Began
}

// floor returns the revision before which clients may see nothing under the prefix.
func (r Record) floor() revision.Revision {
	if r.State == Dropped {
		return r.written
	}
	return max(r.Began, r.RestoredAt)
}

// decodeRecord parses a record. If the row is damaged, it returns a record that refuses all clients.
func decodeRecord(row table.Row) Record {
	var r Record
	if err := json.Unmarshal(row.Value, &r); err != nil || r.State == "" {
		r = Record{State: Damaged}
	}
	r.Prefix = strings.TrimPrefix(row.Key, table.RecordPrefix)
	if r.Access != Full {
		r.Access, r.Grant = splitAccess(r.Access)
	}
	return r.storedAt(row.Revision)
}

// storedAt returns the record as it reads once a write has stored it.
func (r Record) storedAt(written revision.Revision) Record {
	r.written = written
	for _, field := range []*revision.Revision{&r.Began, &r.DroppedAt, &r.RestoredAt, &r.AwaitedAt} {
		if *field == thisWrite {
			*field = written
		}
	}
	return r
}

func (r Record) encode() []byte {
	r.Access = r.storedAccess()
	value, _ := json.Marshal(r) // Only Follow could fail, and it came from a decoder or an encoder.
	return value
}

// replacing returns the write that stores r, if its row is still the one that was read.
func (r Record) replacing() table.Write {
	return table.Write{Key: table.RecordPrefix + r.Prefix, Expect: r.written, Value: r.encode()}
}
