package engine

import (
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
)

// floors is the one place that says whether a revision of some keys is too old.
type floors struct {
	// compacted is the highest compaction. As on etcd, its own change can still be watched.
	compacted revision.Revision
	// began is the last reset, import or drop. Only the changes after it can be watched.
	began revision.Revision
	// origin is where the database's history starts, or zero if that is unknown.
	origin revision.Revision
}

// raisedBy adds what applies to every key in the database.
func (f floors) raisedBy(heads *kv.Heads) floors {
	return floors{compacted: max(f.compacted, heads.Floor), began: max(f.began, heads.Reset), origin: heads.Earliest()}
}

// canRead reports whether the keys may be listed at rev.
func (f floors) canRead(rev revision.Revision) bool {
	return rev >= f.compacted && f.canWatchAfter(rev)
}

// canWatchAfter reports whether the changes above rev may be sent. A revision from
// before the origin is another database's, except for 1, which stands for the start.
func (f floors) canWatchAfter(rev revision.Revision) bool {
	foreign := 1 < rev && rev < f.origin
	return rev >= f.compacted-1 && rev >= f.began && !foreign
}

// firstChange returns the lowest revision from which every later one can be watched.
func (f floors) firstChange() revision.Revision {
	return max(f.compacted, f.began+1, f.origin+1)
}
