package engine

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

// This file has the changes to a record that take one write, and so leave nothing unfinished.

// Open begins a new life on a prefix that is dropped or awaited, or whose record is damaged.
func (i *Inspection) Open(ctx context.Context) (Record, error) {
	if i.Record().State == Damaged {
		if err := i.checkKeysFit(ctx, false); err != nil {
			return i.Record(), err
		}
	}
	if i.Closed() == nil && !i.Awaited() {
		return i.Record(), nil
	}
	return i.change(ctx, open{})
}

// Await keeps clients from an empty prefix whose cluster is still in an etcd, to whom it would look like a cluster that has lost everything.
func (i *Inspection) Await(ctx context.Context) error {
	if i.Closed() != nil || i.Awaited() {
		return nil
	}
	// A conflict is with another replica or an import, which keep clients away too.
	if _, err := i.change(ctx, await{}); !errors.Is(err, errRecordChanged) {
		return err
	}
	return nil
}

// Awaited reports whether Await keeps clients away.
func (i *Inspection) Awaited() bool { return i.above().awaited() != nil }

// Awaiting returns the refusal that clients get from the first awaited record which overlaps the prefix, or nil.
func (i *Inspection) Awaiting() error { return i.records.awaited() }

// AddTenant makes the inspected prefix a tenant's, with the keys that it has. If it is dropped or
// damaged, that begins a new life. It changes nothing if the tenant has these settings already.
func (i *Inspection) AddTenant(ctx context.Context, settings Settings) (Record, error) {
	if err := i.OtherWork(); err != nil {
		return i.Record(), err
	}
	if err := i.checkKeysFit(ctx, settings.OwnKeys); err != nil {
		return i.Record(), err
	}
	return i.change(ctx, addTenant{settings: settings})
}

// checkKeysFit refuses to hide a tenant's keys from it. Where no record says so, two slashes tell own keys.
func (i *Inspection) checkKeysFit(ctx context.Context, ownKeys bool) error {
	r := i.Record()
	if r.State != Damaged && r.Unfinished() != nil {
		return r.Unfinished()
	}
	first, err := i.Present.First(ctx, r.keys())
	if err != nil || first == nil || r.Tenant && ownKeys == r.OwnKeys {
		return err
	}
	own, err := i.Present.First(ctx, table.Prefix(i.Prefix+"/"))
	switch {
	case err != nil:
		return err
	case own != nil && !ownKeys && !r.Tenant:
		return fmt.Errorf("%s has own keys; add its tenant with `spannerstore tenant add %s --own-keys`, and any --state or quota", i.Prefix, r.TenantName())
	case ownKeys && own != nil, !ownKeys && !r.Tenant:
		return nil
	default:
		return fmt.Errorf("%s has keys already, so whether they are own keys cannot change; `spannerstore tenant clone` makes a copy that has own keys", i.Prefix)
	}
}

// SetTenant changes the access and the quota of the inspected tenant, which need not have
// a record yet. Once it has returned, no write that they forbid is applied anywhere.
func (i *Inspection) SetTenant(ctx context.Context, access Access, quota usage.Quota) (Record, error) {
	if r := i.Record(); !r.Tenant && r.Closed() == nil {
		if err := i.checkKeysFit(ctx, false); err != nil {
			return r, err
		}
	}
	return i.change(ctx, setTenant{access: access, quota: quota})
}

// TakeSaved gives a prefix that has no keys what an export says of it.
func (i *Inspection) TakeSaved(ctx context.Context, saved Saved) error {
	_, err := i.change(ctx, importedAlong{saved: &saved})
	return err
}

// SetGrant is a manager's SetTenant. A tenant that is removed with no keys left is dropped too.
func (i *Inspection) SetGrant(ctx context.Context, grant Grant) error {
	if grant == Removed {
		return i.remove(ctx)
	}
	_, err := i.change(ctx, setGrant{grant: grant})
	return err
}

// remove removes the tenant in its last write, so that a call which is cut short can be made again.
func (i *Inspection) remove(ctx context.Context) error {
	if _, err := i.change(ctx, setGrant{grant: Ungranted}); err != nil {
		return err
	}
	// Nothing of the tenant's own can be written any more.
	now, err := i.engine.Inspect(ctx, i.Prefix)
	if err != nil {
		return err
	}
	seen := now.Record()
	if seen.Grant != Ungranted || seen.Began != i.Record().Began {
		return seen.errChanged()
	}
	first, err := now.Present.First(ctx, seen.keys())
	if err != nil {
		return err
	}
	if first == nil {
		unchanged := now.guardedBy(func(above records) error {
			if above.at(seen.Prefix).written != seen.written {
				return seen.errChanged()
			}
			return nil
		})
		unchanged.private = tenantRows(seen.TenantName())
		if err := unchanged.deleteTenantRows(ctx); err != nil {
			return err
		}
	}
	_, err = now.change(ctx, setGrant{grant: Removed, empty: first == nil})
	return err
}

// change stores what follows an event, but only over the record that was inspected.
func (i *Inspection) change(ctx context.Context, e event) (Record, error) {
	seen := i.Record()
	if err := i.records.except(i.Prefix).above(i.Prefix).refusal(Record.Unfinished); err != nil {
		return seen, err
	}
	after, err := next(seen, e)
	if err != nil {
		return seen, err
	}
	if seen.State == Vacant && after.State != Vacant || after.Tenant && !seen.Tenant {
		if err := i.checkNewRecord(ctx, after); err != nil {
			return seen, err
		}
	}
	return i.engine.replaceRecord(ctx, seen, after)
}

// replaceRecord stores a record, unless the row has changed since seen was read.
func (e *Engine) replaceRecord(ctx context.Context, seen, after Record) (Record, error) {
	if after.sameAs(seen) {
		return seen, nil
	}
	result, err := e.write(ctx, after.replacing())
	if err != nil {
		return seen, err
	}
	return after.storedAt(result.Revision), after.checkStored(result)
}

func (r Record) sameAs(other Record) bool { return bytes.Equal(r.encode(), other.encode()) }

// checkStored takes the result of the write that replacing returned.
func (r Record) checkStored(result table.Result) error {
	if !result.Applied {
		return r.errChanged()
	}
	return nil
}

var errRecordChanged = errors.New("has changed since it was read, so nothing was written to it; look at it, and try again")

func (r Record) errChanged() error {
	return fmt.Errorf("the record of %s %w", r.Prefix, errRecordChanged)
}
