// Package transfer moves objects between etcd and Spanner: it imports a snapshot file, imports or
// follows a live etcd and cuts over from it, exports a snapshot file or reads one in place, and drops a cluster or undoes that.
//
// Everything streams in key order, so that a source and the database can be
// compared side by side and memory does not follow their size. Only an import's
// ledger grows, by a fingerprint for each object.
package transfer

import (
	"context"
	"iter"
	"time"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Source is an etcd key space, frozen at one revision. Its rows have no
// revision, and their TTL is the time that the key has left.
type Source interface {
	// Revision is the etcd revision that Entries reads.
	Revision() int64
	// Entries yields the keys under prefix in ascending order, and ends after
	// the first error. Every call yields the same keys and values, unless the source is a reader of etcd's latest.
	Entries(ctx context.Context, prefix string) iter.Seq2[table.Row, error]
	// Count returns the number of keys in a range.
	Count(ctx context.Context, keys table.Range) (int64, error)
}

// entries are rows in key order, which end after the first error.
type entries = iter.Seq2[table.Row, error]

// IsAheadOfSpanner reports whether a source's revision is above the database's next ones. Only one that was bumped by hand can be.
func IsAheadOfSpanner(database *engine.Engine, source int64) bool {
	return source > int64(database.Now().Add(time.Second).Last())
}
