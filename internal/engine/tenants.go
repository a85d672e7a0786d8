package engine

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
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

// TenantName returns that of the tenant whose record it is.
func (r Record) TenantName() string { return strings.Trim(r.Prefix, "/") }

// Tenant returns the cluster under /name/, whose compactions are its own. It takes the
// tenant to have no own keys. The name must have passed CheckTenantName.
func (e *Engine) Tenant(name string) *Cluster {
	c := e.Cluster(table.TenantPrefix(name))
	c.tenant, c.flow, c.private = name, name, tenantRows(name)
	c.withHeads = append(c.withHeads, table.Single(c.floorKey()))
	return c
}

// LookUpTenant is Tenant with own keys or without, as its record says now.
func (e *Engine) LookUpTenant(ctx context.Context, name string) (*Cluster, error) {
	found, err := e.Inspect(ctx, table.TenantPrefix(name))
	if err != nil {
		return nil, err
	}
	if found.Record().State == Damaged {
		return nil, found.Record().Closed()
	}
	c := e.Tenant(name)
	c.keyspace = found.Record().keyspace()
	return c, nil
}

// Administrator returns every stored key, for a client that manages the tenants. No quota binds it.
func (e *Engine) Administrator() *Cluster {
	c := e.Cluster("")
	c.flow, c.administers = "the administrator", true
	return c
}

func tenantRows(name string) []table.Range {
	return []table.Range{table.Single(table.CompactRevKeyPrefix + name), table.Single(table.TenantFloorPrefix + name), table.Single(table.UsagePrefix + name)}
}

func (c *Cluster) deleteTenantRows(ctx context.Context) error {
	for _, row := range tenantRows(strings.Trim(c.prefix, "/")) {
		if _, err := c.Write(ctx, table.Write{Key: row.Start, Expect: table.AnyRevision, Delete: true}); err != nil {
			return err
		}
	}
	return nil
}

// InspectTenant is Inspect for a name that has not been checked.
func (e *Engine) InspectTenant(ctx context.Context, name string) (*Inspection, error) {
	if err := CheckTenantName(name); err != nil {
		return nil, err
	}
	return e.Inspect(ctx, table.TenantPrefix(name))
}

// Tenant is a tenant's record, with its usage.
type Tenant struct {
	Record
	// Usage is nil until a replica has reported it. Reported is when one last found it changed.
	Usage    *usage.Report
	Reported time.Time
}

// Tenants returns every tenant that has a record, in order of name. It reads none of their keys.
func (e *Engine) Tenants(ctx context.Context) (tenants []Tenant, err error) {
	rows, err := usage.TenantRows(ctx, e.store)
	for _, r := range recordsOf(rows, table.Prefix("")) {
		// A damaged record may be a tenant's.
		if !r.Tenant && (r.State != Damaged || CheckTenantName(r.TenantName()) != nil) {
			continue
		}
		t := Tenant{Record: r}
		if report := rowOf(rows, table.UsagePrefix+r.TenantName()); report != nil {
			t.Usage, t.Reported = usage.DecodeReport(report.Value), report.Revision.Timestamp().Time()
		}
		tenants = append(tenants, t)
	}
	return tenants, err
}

// MeterTenants keeps every tenant's usage, enforces its quota, and reports it until Close. The engine must be serving.
func (e *Engine) MeterTenants(defaults usage.Quota) { e.meter.MeterTenants(defaults) }

func meteredTenant(record table.Row) usage.Tenant { return decodeRecord(record).metered() }

func (r Record) metered() usage.Tenant {
	return usage.Tenant{
		Name: r.TenantName(), State: r.Shown(), Quota: r.Quota,
		InUse: r.Tenant && r.IsCluster(), Dropping: r.State == Dropping, Written: r.written,
	}
}

// Usage returns that of a tenant, or of the whole database for any other cluster.
// If ctx ends before it is current, it returns what is known.
func (c *Cluster) Usage(ctx context.Context) usage.Report {
	var current revision.Revision
	if heads, err := c.engine.store.Heads(ctx); err == nil {
		current = heads.Revision
		c.engine.Await(current)
	}
	return c.engine.meter.Report(ctx, c.tenant, current)
}
