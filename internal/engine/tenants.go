package engine

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

// tenantName has no slash, so that no tenant's prefix lies within another's.
var tenantName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$`)

// CheckTenantName refuses what cannot be a tenant's name.
func CheckTenantName(name string) error {
	if !tenantName.MatchString(name) {
		return fmt.Errorf("%q cannot name a tenant: use up to 64 letters, digits, dots, dashes and underscores, and start with a letter or a digit", name)
	}
	return nil
}

// TenantPrefix returns the start of a tenant's stored keys.
func TenantPrefix(name string) string { return "/" + name + "/" }

// TenantName returns that of the tenant whose record it is.
func (r Record) TenantName() string { return strings.Trim(r.Prefix, "/") }

// Tenant returns the cluster under /name/, whose compactions are its own. It takes the
// tenant to have no own keys. The name must have passed CheckTenantName.
func (e *Engine) Tenant(name string) *Cluster {
	c := e.Cluster(TenantPrefix(name))
	c.tenant, c.flow, c.private = name, name, tenantRows(name)
	c.about = append(c.about, table.Single(c.floorKey()))
	return c
}

// LookUpTenant is Tenant with own keys or without, as its record says now.
func (e *Engine) LookUpTenant(ctx context.Context, name string) (*Cluster, error) {
	found, err := e.Inspect(ctx, TenantPrefix(name))
	if err != nil {
		return nil, err
	}
	c := e.Tenant(name)
	c.root = found.Record().Root()
	return c, nil
}

// Administrator returns a hold on every stored key, for a client that manages the tenants. No quota binds it.
func (e *Engine) Administrator() *Cluster {
	c := e.Cluster("")
	c.flow, c.administers = "the administrator", true
	return c
}

func tenantRows(name string) []table.Range {
	return []table.Range{table.Single(table.CompactRevKeyPrefix + name), table.Single(table.TenantFloorPrefix + name), table.Single(table.UsagePrefix + name)}
}

// InspectTenant is Inspect for a name that has not been checked.
func (e *Engine) InspectTenant(ctx context.Context, name string) (*Inspection, error) {
	if err := CheckTenantName(name); err != nil {
		return nil, err
	}
	return e.Inspect(ctx, TenantPrefix(name))
}

// AddTenant makes the inspected prefix a tenant's, with the keys that it has. After a
// drop that begins a new life. It changes nothing if the tenant has these settings already.
func (i *Inspection) AddTenant(ctx context.Context, settings Settings) (Record, error) {
	r := i.Record()
	if err := i.checkKeysFit(ctx, settings.OwnKeys); err != nil {
		return r, err
	}
	chosen := r.IsCluster() && r.Settings != Settings{} && r.Access != Removed
	if chosen && r.Settings != settings {
		return r, fmt.Errorf("the tenant %s exists already, with other settings; change them with `spannerstore tenant set`", r.TenantName())
	}
	r.Began, r.State, r.Settings = r.floor(), Serving, settings
	return i.storeTenant(ctx, r)
}

// checkKeysFit refuses to hide a tenant's keys from it. Those that an export of the
// whole database has brought back have no record, but start with two slashes.
func (i *Inspection) checkKeysFit(ctx context.Context, ownKeys bool) error {
	r := i.Record()
	first, err := i.Present.First(ctx, r.keys())
	if err != nil || first == nil || ownKeys == r.OwnKeys {
		return err
	}
	own, err := i.Present.First(ctx, table.Prefix(i.Prefix+"/"))
	if err != nil || ownKeys && own != nil {
		return err
	}
	return fmt.Errorf("%s holds keys already, so whether they are own keys cannot change; `spannerstore tenant clone` makes a copy that has own keys", i.Prefix)
}

// SetTenant changes the access and the quota of the inspected tenant, which need not have
// a record yet. Once it has returned, no write that they forbid is applied anywhere.
func (i *Inspection) SetTenant(ctx context.Context, access Access, quota usage.Quota) (Record, error) {
	r := i.Record()
	r.Access, r.Quota = access, quota
	if r.State == Vacant {
		r.State = Serving
	}
	return i.storeTenant(ctx, r)
}

// storeTenant writes only over the life and the settings that were inspected.
func (i *Inspection) storeTenant(ctx context.Context, r Record) (Record, error) {
	seen := i.Record()
	if err := i.records.unfinished(); err != nil || seen.Tenant && seen.State == r.State && seen.Settings == r.Settings {
		return r, err
	}
	if i.engine.feed == nil {
		if err := maintain.PrepareToWrite(ctx, i.engine.store); err != nil {
			return r, err
		}
	}
	r.Tenant = true
	result, err := i.engine.store.Write(ctx, r.replacing())
	if err == nil && !result.Applied {
		err = fmt.Errorf("the tenant %s has changed since it was read, so nothing was written; look at it, and try again", r.TenantName())
	}
	return r, err
}

// RemoveTenant keeps the inspected tenant away for good. If it has no keys left, it is dropped too.
func (i *Inspection) RemoveTenant(ctx context.Context) error {
	if _, err := i.SetTenant(ctx, Removed, i.Record().Quota); err != nil {
		return err
	}
	// Nothing of the tenant's own can be written any more.
	now, err := i.engine.Inspect(ctx, i.Prefix)
	if err != nil {
		return err
	}
	first, err := now.Present.First(ctx, table.Prefix(i.Prefix))
	if err != nil || first != nil || now.Record().Access != Removed {
		return err
	}
	work, err := now.Claim(ctx, Dropping, Notes{})
	if err != nil {
		return err
	}
	return work.FinishDrop(context.WithoutCancel(ctx))
}

// Tenant is a tenant's record, with its usage.
type Tenant struct {
	Record
	// Usage is nil until a replica has reported it. Reported is when one last found it changed.
	Usage    *usage.Report
	Reported time.Time

	usageRow *table.Row
}

// Tenants returns every tenant that has a record, in order of name. It reads none of their keys.
func (e *Engine) Tenants(ctx context.Context) (tenants []Tenant, err error) {
	now, err := e.store.Latest(ctx)
	if err != nil {
		return nil, err
	}
	reports := map[string]*table.Row{}
	for row, err := range now.Rows(ctx, table.Prefix(table.UsagePrefix)) {
		if err != nil {
			return nil, err
		}
		reports[strings.TrimPrefix(row.Key, table.UsagePrefix)] = &row
	}
	for row, err := range now.Rows(ctx, table.Prefix(table.RecordPrefix)) {
		if err != nil {
			return nil, err
		}
		t := Tenant{Record: decodeRecord(row)}
		if !t.Tenant {
			continue
		}
		t.usageRow = reports[t.TenantName()]
		// A replica soon replaces a report that is damaged.
		if report := new(usage.Report); t.usageRow != nil && json.Unmarshal(t.usageRow.Value, report) == nil {
			t.Usage, t.Reported = report, t.usageRow.Revision.Timestamp().Time()
		}
		tenants = append(tenants, t)
	}
	return tenants, nil
}
