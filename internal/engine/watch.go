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

// Since returns the revision above which a change can end the watch. A watch that
// starts in the future still belongs to the life in which it was given.
func (w Watch) Since() revision.Revision { return min(w.after, w.Current) }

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
	wanted := func(change *table.Change) bool { return Concerns(change, w.keys, w.after) }
	return &Replay{w, w.cluster.engine.feed.NewReplay(wanted, history.Reader{Audience: audience, Tenant: w.cluster.tenant})}
}

// Next is history.Replay's, unless a floor has passed from meanwhile.
func (r *Replay) Next(ctx context.Context, from, to revision.Revision, buffer []table.Change) ([]table.Change, revision.Revision, error) {
	if !r.watch.lastFloors().canWatchAfter(from) {
		return nil, 0, table.ErrBelowFloor
	}
	return r.replay.Next(ctx, from, to, buffer)
}

// Concerns reports whether a watch of keys, which starts above a revision, must hear
// of a change: it is to one of them, or closes them.
func Concerns(change *table.Change, keys table.Range, after revision.Revision) bool {
	if closed, closes := Closes(change); closes {
		return closed.Overlaps(keys)
	}
	return change.Revision > after && keys.Contains(change.Key)
}

// Closes returns the keys whose watches a change ends: it closes or opens their prefix, takes
// their clients' reads away, or gives them other names. So no watch sees unfinished work or another life.
func Closes(change *table.Change) (keys table.Range, closes bool) {
	if change.Kind == table.Deleted || !strings.HasPrefix(change.Key, table.RecordPrefix) {
		return table.Range{}, false
	}
	now, before := decodeRecord(table.Row{Key: change.Key, Value: change.Value}), Record{State: Vacant}
	if change.Kind == table.Updated {
		before = decodeRecord(table.Row{Value: change.Previous})
	}
	firstUse := before.State == Vacant && now.State == Serving
	withdrawn := before.allowsReads() && !now.allowsReads()
	return now.keys(), now.State != before.State && !firstUse || withdrawn || now.OwnKeys != before.OwnKeys
}

func (r Record) allowsReads() bool { return r.Access.allowsReads() && r.Grant == Granted }
