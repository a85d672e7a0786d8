package engine

import (
	"context"
	"strings"

	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Watch describes a watch that the records and the floors allow. Only a Cluster makes one.
type Watch struct {
	Filter
	// Current was the current revision when the watch was made.
	Current revision.Revision

	cluster *Cluster
	floors  floors
}

// Filter decides which changes a watch is sent, and which change ends it.
type Filter struct {
	Keys table.Range
	// After is the revision above which changes are sent.
	After revision.Revision
	// Since is the revision above which the filter must see every change. It is below
	// After for a watch that starts in the future, whose keys can be closed before then.
	Since revision.Revision
}

// Wants reports whether the watch is sent a change above Since. If the change
// ends the watch, it returns table.ErrBelowFloor, so that the client lists again.
func (f *Filter) Wants(change *Change) (bool, error) {
	if change.EndsWatches && f.isUnder(change.Key) {
		return false, table.ErrBelowFloor
	}
	return change.Revision > f.After && f.Keys.Contains(change.Key), nil
}

// isUnder reports whether a key is that of a record which covers some of the watched keys.
func (f *Filter) isUnder(recordKey string) bool {
	prefix, isRecord := strings.CutPrefix(recordKey, table.RecordPrefix)
	return isRecord && table.Prefix(prefix).Overlaps(f.Keys)
}

// Change is a change that has been prepared for any number of filters.
type Change struct {
	table.Change
	// EndsWatches means that the change matters to watches of other keys than its own.
	EndsWatches bool
}

// NewChange decodes a change to a record, so that no filter has to. The change ends the watches under the
// record if it closes or opens the prefix, forbids reads, or turns own keys on or off. So no watch
// sees an unfinished import or drop, or another life.
func NewChange(change table.Change) Change {
	if change.Kind == table.Deleted || !strings.HasPrefix(change.Key, table.RecordPrefix) {
		return Change{Change: change}
	}
	before, after := Record{State: Vacant}, decodeRecord(table.Row{Value: change.Value})
	if change.Kind == table.Updated {
		before = decodeRecord(table.Row{Value: change.Previous})
	}
	firstUse := before.State == Vacant && after.State == Serving
	closesOrOpens := after.State != before.State && !firstUse
	forbidsReads := before.allowsReads() && !after.allowsReads()
	return Change{change, closesOrOpens || forbidsReads || after.OwnKeys != before.OwnKeys}
}

func (r Record) allowsReads() bool { return r.Access.allowsReads() && r.Grant == Granted }

func (c *Cluster) newWatch(keys table.Range, after revision.Revision, heads *kv.Heads, floors floors) Watch {
	filter := Filter{Keys: keys, After: after, Since: min(after, heads.Revision)}
	return Watch{Filter: filter, Current: heads.Revision, cluster: c, floors: floors}
}

// WatchAfter starts where a list at rev ends. It gives table.ErrBelowFloor if that list would.
func (c *Cluster) WatchAfter(ctx context.Context, keys table.Range, rev revision.Revision) (Watch, error) {
	heads, floors, err := c.look(ctx, keys)
	if err != nil {
		return Watch{}, err
	}
	if !floors.canRead(rev) {
		return Watch{}, table.ErrBelowFloor
	}
	return c.newWatch(keys, rev, heads, floors), nil
}

// WatchFrom starts with the change at first, as etcd does, or with the next change if first is zero.
// If it gives table.ErrBelowFloor, the watch has no keys, and its FirstChange says where one could start.
func (c *Cluster) WatchFrom(ctx context.Context, keys table.Range, first revision.Revision) (Watch, error) {
	heads, floors, err := c.look(ctx, keys)
	switch {
	case err != nil:
		return Watch{}, err
	case first == 0:
		return c.newWatch(keys, heads.Revision, heads, floors), nil
	case !floors.canWatchAfter(first - 1):
		return c.newWatch(table.Range{Start: keys.Start, End: keys.Start}, 0, heads, floors), table.ErrBelowFloor
	default:
		return c.newWatch(keys, first-1, heads, floors), nil
	}
}

// FirstChange returns the lowest revision at which a watch of these keys can start, by the floors known so far.
func (w Watch) FirstChange() revision.Revision { return w.lastFloors().firstChange() }

func (w Watch) lastFloors() floors { return w.floors.raisedBy(w.cluster.engine.store.LastHeads()) }

// Replay reads those of a watch's changes that have left memory from Spanner.
type Replay struct {
	watch  Watch
	replay *history.Replay
	// ended is set once the filter has met the change that ends the watch.
	ended error
}

// NewReplay returns a replay for the watch. That of a watch cache never waits behind those of clients.
func (w Watch) NewReplay(forCache bool) *Replay {
	r, reader := &Replay{watch: w}, history.Reader{Audience: history.ForClient, Tenant: w.cluster.tenant}
	if forCache {
		reader.Audience = history.ForWatchCache
	}
	r.replay = w.cluster.engine.feed.NewReplay(r.wants, reader)
	return r
}

func (r *Replay) wants(stored *table.Change) (wanted bool) {
	// The test of the key spares decoding other clusters' records.
	if r.ended == nil && (r.watch.Keys.Contains(stored.Key) || r.watch.isUnder(stored.Key)) {
		change := NewChange(*stored)
		wanted, r.ended = r.watch.Wants(&change)
	}
	return wanted
}

// Next is history.Replay's. It gives table.ErrBelowFloor if a floor has risen above from, or a change ends the watch.
func (r *Replay) Next(ctx context.Context, from, to revision.Revision, buffer []table.Change) ([]table.Change, revision.Revision, error) {
	if !r.watch.lastFloors().canWatchAfter(from) {
		return nil, 0, table.ErrBelowFloor
	}
	changes, through, err := r.replay.Next(ctx, from, to, buffer)
	if r.ended != nil {
		return nil, 0, r.ended
	}
	return changes, through, err
}
