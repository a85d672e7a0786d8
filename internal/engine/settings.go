package engine

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

var (
	// ErrKeysMoved refuses a call of a tenant's Cluster that is wrong about own keys. LookUpTenant gives the right one.
	ErrKeysMoved = errors.New("the tenant has been set up anew")
	// ErrAccess refuses a call that an operator has forbidden.
	ErrAccess = errors.New("as its operator has chosen")
	// ErrGrant refuses a tenant that its manager has not let in.
	ErrGrant = errors.New("as its manager has chosen")
)

// Settings are what an operator has chosen for a tenant. They outlast every import,
// drop and call of a manager. Their JSON is part of the stored format.
type Settings struct {
	// OwnKeys gives the tenant a whole key space, each key of which is stored after the tenant's prefix.
	OwnKeys bool        `json:"ownKeys,omitzero"`
	Access  Access      `json:"access,omitzero"`
	Quota   usage.Quota `json:"quota,omitzero"`
}

// Access is what an operator lets clients do with a tenant's keys. One that is unknown allows nothing.
type Access string

// The kinds of access.
const (
	Full      Access = ""
	ReadOnly  Access = "read-only"
	Suspended Access = "suspended"
)

func (a Access) allowsReads() bool { return a == Full || a == ReadOnly }

// Grant is what a manager has said of a tenant through etcd's Auth API. It does not bind the manager itself.
type Grant string

// The grants.
const (
	Granted Grant = ""
	// Ungranted is a user that has no role, and Removed one that has been deleted.
	Ungranted Grant = "ungranted"
	Removed   Grant = "removed"
)

// storedAccess lists, with commas between, the operator's access, the manager's grant, and a drop. A server
// refuses clients under an access that it does not know, so servers of the last release obey all three.
func (r Record) storedAccess() Access {
	words := []string{string(r.Access), string(r.Grant)}
	if r.State == Dropped && r.DroppedAt != 0 {
		words = append(words, string(Dropped))
	}
	return Access(strings.Join(slices.DeleteFunc(words, func(word string) bool { return word == "" }), ","))
}

func splitAccess(stored Access) (Access, Grant) {
	var access []string
	grant := Granted
	for word := range strings.SplitSeq(string(stored), ",") {
		switch word {
		case string(Ungranted), string(Removed):
			grant = Grant(word)
		case string(Dropped):
		default:
			access = append(access, word)
		}
	}
	return Access(strings.Join(access, ",")), grant
}

// Saved is what an export keeps of a record. Its JSON is part of the export's format.
type Saved struct {
	Prefix string `json:"prefix"`
	Tenant bool   `json:"tenant,omitzero"`
	Settings
	Grant Grant `json:"grant,omitzero"`
	// Closed means that the export has none of the prefix's keys, and that its clients must not begin anew.
	Closed bool `json:"closed,omitzero"`
}

// Saved returns what an export keeps of the record.
func (r Record) Saved() Saved {
	return Saved{Prefix: r.Prefix, Tenant: r.Tenant, Settings: r.Settings, Grant: r.Grant, Closed: r.Closed() != nil}
}

// Check refuses what no export would contain.
func (s Saved) Check() error {
	name := strings.Trim(s.Prefix, "/")
	if !strings.HasPrefix(s.Prefix, "/") || !strings.HasSuffix(s.Prefix, "/") || s.Tenant && s.Prefix != table.TenantPrefix(name) {
		return fmt.Errorf("%.200q is no prefix", s.Prefix)
	}
	if s.Tenant {
		return CheckTenantName(name)
	}
	return nil
}

// Shown returns the tenant's state, or what limits it while it is serving.
func (r Record) Shown() string {
	switch {
	case r.State == Serving && r.Access != Full:
		return string(r.Access)
	case r.State == Serving && r.Grant != Granted:
		return string(r.Grant)
	default:
		return string(r.State)
	}
}

// TakesWrites reports whether the prefix's own clients may write.
func (r Record) TakesWrites() bool {
	return r.Closed() == nil && r.Access == Full && r.Grant == Granted
}

// keyspace turns the keys that the prefix's clients name into stored ones, and back.
func (r Record) keyspace() table.Keyspace {
	if r.OwnKeys {
		return table.Keyspace(r.Prefix)
	}
	return ""
}

func (r Record) errAccess() error {
	return fmt.Errorf("the tenant %s is %s, %w", r.TenantName(), r.Access, ErrAccess)
}
