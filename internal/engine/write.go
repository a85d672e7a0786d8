package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

// errRecordDue refuses a client's write until the records say that the prefix is in use.
var errRecordDue = errors.New("the cluster's record must be written first")

// Write is kv.Store's, if the records above the key allow it when it commits.
// A client's first write under a prefix makes its record.
func (c *Cluster) Write(ctx context.Context, w kv.Write) (kv.Result, error) {
	w, err := c.guarded(w)
	if err != nil {
		return kv.Result{}, err
	}
	if account := c.accountFor(w); account != nil {
		end, err := account.BeginPut(w.Key)
		if err != nil {
			return kv.Result{}, err
		}
		defer end()
	}
	for {
		result, refusal := c.engine.store.Write(ctx, w)
		if !errors.Is(refusal, errRecordDue) {
			return result, refusal
		}
		// A record whose outcome was unknown counts as failed only now that it is still due.
		if err != nil {
			return kv.Result{}, err
		}
		err = c.record(ctx, w.Key)
	}
}

func isLease(key string) bool { return kubekeys.KindOf(key) == kubekeys.Lease }

// HoldAnswer follows an update of key, and returns once a watch cache is likely to have it: the
// one on this server if cachedHere, and otherwise one on another. No controller waits for a lease's event.
func (e *Engine) HoldAnswer(ctx context.Context, key string, updated revision.Revision, cachedHere bool) {
	switch {
	case isLease(key):
	case cachedHere:
		e.feed.Hold(ctx, updated)
	default:
		e.feed.HoldForOthers(ctx, updated)
	}
}

// accountFor returns the account whose quota binds a write, or nil.
func (c *Cluster) accountFor(w kv.Write) *usage.Account {
	if c.tenant == "" || w.Delete || !strings.HasPrefix(w.Key, c.prefix) {
		return nil
	}
	return c.engine.meter.accountOf(c.tenant)
}

func (c *Cluster) guarded(w kv.Write) (kv.Write, error) {
	governed, err := c.confine(table.Single(w.Key))
	account := c.accountFor(w)
	w.Flow = cmp.Or(c.flow, w.Flow)
	w.Renewal = isLease(w.Key)
	w.Guard.Keys = c.recordKeys(governed.Start)
	w.Guard.Check = func(rows []table.Row, current *table.Row) error {
		found := recordsOf(rows, c.engine.LastHeads(), governed)
		if c.prefix == "" && !found.anyCluster() {
			c.engine.stray.Store(&governed.Start)
		}
		if err := c.mayWrite(found); err != nil || account == nil {
			return err
		}
		// The record is newer than the feed's copy may be.
		c.engine.meter.refresh(found.at(c.prefix))
		return account.CheckSpace(w.Key, len(w.Value), current)
	}
	return w, err
}

func (c *Cluster) mayClientWrite(above records) error {
	if err := c.mayClientRead(above); err != nil {
		return err
	}
	for _, r := range above {
		if r.Access != Full {
			return &AccessError{r}
		}
	}
	due, err := c.recordsDue(above)
	if len(due) > 0 {
		return errRecordDue
	}
	return err
}

// recordsDue returns the records that must be stored before a client writes under those above.
func (c *Cluster) recordsDue(above records) (due records, err error) {
	if c.prefix != "" && !slices.ContainsFunc(above, func(r Record) bool { return r.Prefix == c.prefix }) {
		above = append(slices.Clip(above), above.at(c.prefix))
	}
	for _, r := range above {
		after, err := next(r, clientWrite{own: r.Prefix == c.prefix, tenant: c.tenant != "", administers: c.administers})
		if err != nil {
			return nil, err
		}
		if after.State != r.State || after.Tenant != r.Tenant {
			due = append(due, after)
		}
	}
	return due, nil
}

// Enter is for a server that starts on the prefix. It returns a *ClosedError, or
// makes the record so that no write has to wait for that.
func (c *Cluster) Enter(ctx context.Context) error {
	heads, err := c.engine.store.Heads(ctx, c.about...)
	if err != nil {
		return err
	}
	// A new database stays at revision 1 until a client writes, as a new etcd does.
	above := recordsOf(heads.Beside, heads, table.Single(c.prefix))
	if err := above.refusal(Record.Closed); err != nil || heads.Revision == 1 {
		return err
	}
	return c.storeRecordsDue(ctx, above)
}

// record stores the records that are due before a write to key.
func (c *Cluster) record(ctx context.Context, key string) error {
	governed, err := c.confine(table.Single(key))
	if err != nil {
		return err
	}
	heads, err := c.engine.store.Heads(ctx, c.about...)
	if err != nil {
		return err
	}
	return c.storeRecordsDue(ctx, recordsOf(heads.Beside, heads, governed))
}

// storeRecordsDue takes a conflict to mean that another has been quicker.
func (c *Cluster) storeRecordsDue(ctx context.Context, above records) error {
	due, err := c.recordsDue(above)
	if err != nil {
		return err
	}
	for _, r := range due {
		if _, err := c.engine.store.Write(ctx, r.replacing()); err != nil {
			return err
		}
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
		raise := kv.Write{Key: c.floorKey(), Value: table.EncodeNumber(int64(rev))}
		if row := rowOf(heads.Beside, raise.Key); row != nil {
			raise.Expect = row.Revision
		}
		if result, err := c.Write(ctx, raise); err != nil || result.Applied {
			return err
		}
	}
}
