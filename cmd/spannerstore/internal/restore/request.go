package restore

import (
	"context"
	"fmt"
	"slices"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Request says what to restore.
type Request struct {
	// Prefix is the cluster's, and Catalog has its resources.
	Prefix  string
	Catalog stored.Catalog
	// At is the time to go back to. With a File it is the file's, or zero if the history does not lead from that to the present.
	At revision.Revision
	// File, unless it is nil, has the past. OtherCluster means that it was taken from another cluster.
	File         history.Table
	OtherCluster bool
	// Choice, unless it is nil, undoes only some of the changes since At.
	Choice *Choice

	// Keys are in order, and do not overlap. Selects picks among them, and is called concurrently.
	Keys    []table.Range
	Selects func(key string) bool
	// Named means that the user named the resource. Only then are Events, Leases and the like restored.
	Named bool
	// Objects has, for each that the user named, the keys at which it may be. Namespace is set if the user named only that.
	Objects   [][]string
	Namespace string

	// Prune deletes what did not exist then.
	Prune bool
	// KeepUIDs gives owners their old UIDs, for a garbage collector that will start afresh.
	KeepUIDs bool
	// Force overrides the rules' objections.
	Force bool
	// Keyring is nil without an encryption configuration.
	Keyring *stored.Keyring
	// Command is the restore's command line up to its scope, for advice.
	Command string
	// LookAgain returns the cluster as it is at the time of the call, for what may have changed since the plan.
	LookAgain func(context.Context) (*engine.Inspection, error)

	leftOut []table.Range
}

// LeaveOutParts keeps the restore away from the parts of a cluster that were imported or dropped since its
// time, and returns those that it would have reached. A file needs no history, so it avoids only closed parts.
func (r *Request) LeaveOutParts(cluster *engine.Inspection) (parts []string, _ error) {
	for _, record := range cluster.Records() {
		keys := table.Prefix(record.Prefix)
		if len(record.Prefix) <= len(cluster.Prefix) || record.Closed() == nil && (record.Began <= r.At || r.File != nil) {
			continue
		}
		if !slices.ContainsFunc(r.Keys, func(wanted table.Range) bool { return !keys.Covers(wanted) }) {
			return nil, fmt.Errorf("%s has been imported or dropped since that time, so it cannot go back to it", stored.Printable(record.Prefix))
		}
		r.leftOut = append(r.leftOut, keys)
		if slices.ContainsFunc(r.Keys, keys.Overlaps) {
			parts = append(parts, record.Prefix)
		}
	}
	return parts, nil
}

func (r *Request) leavesOut(key string) bool {
	return slices.ContainsFunc(r.leftOut, func(keys table.Range) bool { return keys.Contains(key) })
}

func (r *Request) locate(key string) stored.Location { return r.opener().Locate(key) }

func (r *Request) opener() incident.Opener {
	return incident.Opener{Prefix: r.Prefix, Keyring: r.Keyring}
}

func (r *Request) open(ctx context.Context, key string, value []byte) *stored.Object {
	return r.Keyring.Open(ctx, r.locate(key).Resource, key, value)
}

// covers reports whether a key is in the scope that the user named.
func (r *Request) covers(key string) bool {
	return r.Selects(key) && !r.leavesOut(key) && (r.Named || !r.locate(key).Resource.IsBookkeeping())
}
