package engine

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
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
	if found.Record().State == Damaged {
		return nil, found.Record().Closed()
	}
	c := e.Tenant(name)
	c.keyspace = found.Record().Keyspace()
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

func (c *Cluster) deleteTenantRows(ctx context.Context) error {
	for _, row := range tenantRows(strings.Trim(c.prefix, "/")) {
		if _, err := c.Write(ctx, kv.Write{Key: row.Start, Expect: kv.AnyRevision, Delete: true}); err != nil {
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
	return e.Inspect(ctx, TenantPrefix(name))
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
		// A damaged record may be a tenant's.
		if !t.Tenant && (t.State != Damaged || CheckTenantName(t.TenantName()) != nil) {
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
