package engine

import (
	"context"
	"strings"

	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Watch is a cluster's leave to follow the changes to some keys. Only this package makes one.
type Watch struct {
	// Current was the current revision when it was given.
	Current revision.Revision

	cluster *Cluster
	keys    table.Range
	after   revision.Revision
	floors  floors
}

func (c *Cluster) newWatch(keys table.Range, after revision.Revision, heads *kv.Heads, floors floors) Watch {
	return Watch{Current: heads.Revision, cluster: c, keys: keys, after: after, floors: floors}
}

// WatchAfter follows a list at rev, and gives table.ErrBelowFloor where that list would.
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

// WatchFrom starts at the change at first, as etcd does, or with zero at the next.
// With table.ErrBelowFloor comes a watch of no keys, whose FirstChange would do.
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

// Keys returns the keys that are watched.
func (w Watch) Keys() table.Range { return w.keys }

// After returns the revision above which the watch starts.
func (w Watch) After() revision.Revision { return w.after }

// FirstChange returns the lowest revision that the floors known so far let a watch of these keys start at.
func (w Watch) FirstChange() revision.Revision { return w.lastFloors().firstChange() }

func (w Watch) lastFloors() floors { return w.floors.raisedBy(w.cluster.engine.LastHeads()) }

// Replay reads a watch's changes from Spanner, once they are no longer in memory.
type Replay struct {
	watch  Watch
	replay *history.Replay
}

// NewReplay returns a replay of the watch's changes, and of those that close it.
func (w Watch) NewReplay(audience history.Audience) *Replay {
	wanted := func(change *table.Change) bool { return Concerns(change, w.keys) }
	return &Replay{w, w.cluster.engine.feed.NewReplay(wanted, history.Reader{Audience: audience, Tenant: w.cluster.tenant})}
}

// Next is history.Replay's, unless a floor has passed from meanwhile.
func (r *Replay) Next(ctx context.Context, from, to revision.Revision, buffer []table.Change) ([]table.Change, revision.Revision, error) {
	if !r.watch.lastFloors().canWatchAfter(from) {
		return nil, 0, table.ErrBelowFloor
	}
	return r.replay.Next(ctx, from, to, buffer)
}

// Concerns reports whether a watch of keys must hear of a change: it is to one of them, or closes them.
func Concerns(change *table.Change, keys table.Range) bool {
	if closed, closes := Closes(change); closes {
		return closed.Overlaps(keys)
	}
	return keys.Contains(change.Key)
}

// Closes returns the keys on which a change begins an import, a drop or a suspension, or gives
// them other names. Their watches end there, so that none sees unfinished work or crosses into another life.
func Closes(change *table.Change) (keys table.Range, closes bool) {
	if change.Kind == table.Deleted || !strings.HasPrefix(change.Key, table.RecordPrefix) {
		return table.Range{}, false
	}
	now, before := decodeRecord(table.Row{Key: change.Key, Value: change.Value}), decodeRecord(table.Row{Value: change.Previous})
	return now.keys(), before.isOpen() && !now.isOpen() || now.OwnKeys != before.OwnKeys
}

func (r Record) isOpen() bool { return r.Unfinished() == nil && r.Access.allowsReads() }
