package engine

import (
	"errors"
	"fmt"

	"github.com/spannerstore/spannerstore/internal/usage"
)

// ErrKeysMoved refuses a call of a tenant's Cluster that is wrong about own keys. LookUpTenant gives the right one.
var ErrKeysMoved = errors.New("the tenant has been set up anew")

// Settings are what an operator has chosen for a tenant. Their JSON is part of the stored format.
type Settings struct {
	// OwnKeys gives the tenant a whole key space, each key of which is stored after the tenant's prefix.
	OwnKeys bool        `json:"ownKeys,omitzero"`
	Access  Access      `json:"access,omitzero"`
	Quota   usage.Quota `json:"quota,omitzero"`
}

// Access says what a tenant's clients may do. It outlasts a drop, so that clients
// which are still running cannot begin a new life. One that is unknown allows nothing.
type Access string

// The kinds of access. The last two are set through etcd's Auth API, and keep only the tenant itself away.
const (
	Full      Access = ""
	ReadOnly  Access = "read-only"
	Suspended Access = "suspended"
	// Ungranted is a user that has no role, and Removed one that has been deleted.
	Ungranted Access = "ungranted"
	Removed   Access = "removed"
)

func (a Access) allowsReads() bool { return a == Full || a == ReadOnly }

// ByAuth reports whether the access was withheld through etcd's Auth API.
func (a Access) ByAuth() bool { return a == Ungranted || a == Removed }

// Shown returns the one word for a tenant's state and access.
func (r Record) Shown() string {
	if r.State == Serving && r.Access != Full {
		return string(r.Access)
	}
	return string(r.State)
}

// Root returns what is stored before each key that the prefix's clients name.
func (r Record) Root() string {
	if r.OwnKeys {
		return r.Prefix
	}
	return ""
}

// AccessError refuses a call that a tenant's access does not allow.
type AccessError struct{ Record }

func (e *AccessError) Error() string {
	return fmt.Sprintf("the tenant %s is %s", e.TenantName(), e.Access)
}

// refusal returns the error of the first record whose access is not allowed.
func (rs records) refusal(allowed func(Access) bool) error {
	for _, r := range rs {
		if !allowed(r.Access) {
			return &AccessError{r}
		}
	}
	return rs.unfinished()
}
