package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

// recordDueError refuses a client's write until the record of a prefix says that it is in use.
type recordDueError struct{ prefix string }

func (e *recordDueError) Error() string {
	return "the record of " + e.prefix + " must be written first"
}

// Write applies w at most once, if the records above the key allow it when it commits.
// A client's first write under a prefix makes its record.
func (c *Cluster) Write(ctx context.Context, w table.Write) (table.Result, error) {
	account := c.accountFor(w)
	w, err := c.guarded(w, account)
	if err != nil {
		return table.Result{}, err
	}
	if account != nil {
		end, err := account.BeginPut(w.Key)
		if err != nil {
			return table.Result{}, err
		}
		defer end()
	}
	for {
		result, refusal := c.engine.store.Write(ctx, w)
		due, isDue := errors.AsType[*recordDueError](refusal)
		if !isDue {
			return result, refusal
		}
		// A record whose outcome was unknown counts as failed only now that it is still due.
		if err != nil {
			return table.Result{}, err
		}
		var found *Inspection
		if found, err = c.engine.Inspect(ctx, due.prefix); err == nil {
			err = c.storeRecord(ctx, found)
		}
	}
}

// accountFor returns the account whose quota binds a write, or nil.
func (c *Cluster) accountFor(w table.Write) *usage.Account {
	if c.tenant == "" || w.Delete || !strings.HasPrefix(w.Key, c.prefix) {
		return nil
	}
	return c.engine.meter.Account(c.tenant)
}

// guarded makes a write depend on the records above its key, and on the space in account unless that is nil.
func (c *Cluster) guarded(w table.Write, account *usage.Account) (table.Write, error) {
	governed, err := c.confine(table.Single(w.Key))
	w.Flow = cmp.Or(c.flow, w.Flow)
	w.Guard.Keys = c.recordKeys(governed.Start)
	proven := c.clusterProvenBy(w)
	w.Guard.Check = func(rows []table.Row, current *table.Row) error {
		above := recordsOf(rows, governed)
		if err := c.mayWrite(above, proven); err != nil || account == nil {
			return err
		}
		c.engine.meter.NoteTenant(above.at(c.prefix).metered())
		return account.CheckSpace(w.Key, len(w.Value), current)
	}
	return w, err
}

// clusterProvenBy returns the prefix whose record a write needs, whatever prefix its client has named, or "".
// It is one of those whose records the write's guard reads.
func (c *Cluster) clusterProvenBy(w table.Write) string {
	if c.tenant != "" || c.commandRule != nil {
		return ""
	}
	proven := kubekeys.ClusterProvenBy(w.Key, w.Value)
	if proven == "" || !slices.Contains(w.Guard.Keys, table.RecordPrefix+proven) {
		return ""
	}
	return proven
}

// mayWrite judges a client's write, which may prove that a prefix is a whole cluster's.
func (c *Cluster) mayWrite(above records, proven string) error {
	if err := c.mayRead(above); err != nil || c.commandRule != nil {
		return err
	}
	cluster := cmp.Or(proven, c.prefix)
	recorded := cluster == ""
	for _, r := range above {
		switch {
		case r.Access != Full:
			return r.errAccess()
		case r.State == Dropped:
			// Only an administrator comes this far.
			return &recordDueError{r.Prefix}
		case r.State != Serving:
		case r.Tenant, r.Prefix == cluster && c.tenant == "", proven == "" && kubekeys.IsGroupIn(r.Prefix, cluster):
			recorded = true
		}
	}
	if !recorded {
		return &recordDueError{cluster}
	}
	return nil
}

// Enter is for a server that starts on the prefix. It returns a *ClosedError or ErrOverlap,
// or makes the record so that no write has to wait for that.
func (c *Cluster) Enter(ctx context.Context) error {
	found, err := c.engine.Inspect(ctx, c.prefix)
	if err != nil {
		return err
	}
	// A new database stays at revision 1 until a client writes, as a new etcd does.
	if err := cmp.Or(found.above().refusal(Record.Closed), found.above().awaited()); err != nil || found.Revision == 1 {
		return err
	}
	if errors.As(c.mayWrite(found.above(), ""), new(*recordDueError)) {
		return c.storeRecord(ctx, found)
	}
	return nil
}

// storeRecord takes a conflict to mean that another server has been quicker.
func (c *Cluster) storeRecord(ctx context.Context, found *Inspection) error {
	if _, err := found.change(ctx, clientWrite{tenant: c.tenant != "", administers: c.administers}); !errors.Is(err, errRecordChanged) {
		return err
	}
	return nil
}

// Compact is etcd's. It raises a tenant's own floor, or else that of every cluster.
func (c *Cluster) Compact(ctx context.Context, rev revision.Revision) error {
	for {
		heads, floors, err := c.look(ctx, table.Single(c.CompactRevKey()))
		if err == nil {
			err = rev.CheckNotAfter(heads.Revision)
		}
		switch {
		case err != nil:
			return err
		case rev <= floors.compacted:
			return table.ErrBelowFloor
		case c.tenant == "":
			return c.engine.Compact(ctx, rev)
		}
		raise := table.Write{Key: c.floorKey(), Value: table.EncodeNumber(int64(rev))}
		if row := rowOf(heads.Rows, raise.Key); row != nil {
			raise.Expect = row.Revision
		}
		if result, err := c.Write(ctx, raise); err != nil || result.Applied {
			return err
		}
	}
}
