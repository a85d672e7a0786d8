package metrics

import (
	"sync"

	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"

	"github.com/spannerstore/spannerstore/internal/usage"
)

var (
	tenantState     = tenantGauge("state", "1 for the state that a tenant is in.", "state")
	tenantBytes     = tenantGauge("bytes", "Bytes of a tenant's keys and values.")
	tenantObjects   = tenantGauge("objects", "A tenant's keys.")
	tenantWrites    = tenantGauge("writes_per_second", "A tenant's recent writes through all replicas, without deletes.")
	tenantCharged   = tenantGauge("quota_used_bytes", "Bytes that count towards a tenant's quota, which leaves out Events and leases.")
	tenantQuota     = tenantGauge("quota_bytes", "A tenant's quota of bytes, or 0 for none.")
	tenantRateQuota = tenantGauge("quota_writes_per_second", "A tenant's quota of writes a second, or 0 for none.")
	tenantResources = tenantGauge("resource_bytes", "Bytes of each of a tenant's largest resources.", "resource")

	registerTenants = sync.OnceFunc(func() {
		legacyregistry.MustRegister(tenantState, tenantBytes, tenantObjects, tenantWrites, tenantCharged, tenantQuota, tenantRateQuota, tenantResources)
	})
)

// Usage is the series that show one tenant's usage. It is not safe for concurrent use.
type Usage struct {
	database, tenant string
	shown            map[series]float64
}

// series is one of a tenant's, with the value of its further label if it has one.
type series struct {
	gauge *metrics.GaugeVec
	label string
	more  bool
}

// ForUsage returns a tenant's series, none of which is shown yet.
func ForUsage(database, tenant string) *Usage {
	registerTenants()
	return &Usage{database: database, tenant: tenant}
}

// Show replaces the series.
func (u *Usage) Show(state string, r usage.Report) {
	values := map[series]float64{
		{tenantState, state, true}: 1,
		{gauge: tenantBytes}:       float64(r.Bytes),
		{gauge: tenantObjects}:     float64(r.Objects),
		{gauge: tenantWrites}:      r.WritesPerSecond,
		{gauge: tenantCharged}:     float64(r.ChargedBytes()),
		{gauge: tenantQuota}:       float64(r.Quota.Bytes),
		{gauge: tenantRateQuota}:   float64(r.Quota.WritesPerSecond),
	}
	for _, resource := range r.Largest {
		values[series{tenantResources, resource.Name, true}] = float64(resource.Bytes)
	}
	u.replace(values)
}

// Hide removes the series.
func (u *Usage) Hide() { u.replace(nil) }

func (u *Usage) replace(values map[series]float64) {
	for s := range u.shown {
		if _, stays := values[s]; !stays {
			s.gauge.DeleteLabelValues(u.labelsOf(s)...)
		}
	}
	for s, value := range values {
		s.gauge.WithLabelValues(u.labelsOf(s)...).Set(value)
	}
	u.shown = values
}

func (u *Usage) labelsOf(s series) []string {
	if s.more {
		return []string{u.database, u.tenant, s.label}
	}
	return []string{u.database, u.tenant}
}

func tenantGauge(name, help string, more ...string) *metrics.GaugeVec {
	opts := &metrics.GaugeOpts{Namespace: namespace, Subsystem: "tenant", Name: name, Help: help}
	return metrics.NewGaugeVec(opts, append([]string{"database", "tenant"}, more...))
}
