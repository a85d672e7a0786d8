package usage

import (
	"sync"

	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
)

var (
	stateGauge     = newGauge("state", "1 for the state that a tenant is in.", "state")
	bytesGauge     = newGauge("bytes", "Bytes of a tenant's keys and values.")
	objectsGauge   = newGauge("objects", "A tenant's keys.")
	writesGauge    = newGauge("writes_per_second", "A tenant's recent writes through all replicas, without deletes.")
	chargedGauge   = newGauge("quota_used_bytes", "Bytes that count towards a tenant's quota, which leaves out Events and leases.")
	quotaGauge     = newGauge("quota_bytes", "A tenant's quota of bytes, or 0 for none.")
	rateQuotaGauge = newGauge("quota_writes_per_second", "A tenant's quota of writes a second, or 0 for none.")
	resourceGauge  = newGauge("resource_bytes", "Bytes of each of a tenant's largest resources.", "resource")

	registerGauges = sync.OnceFunc(func() {
		legacyregistry.MustRegister(stateGauge, bytesGauge, objectsGauge, writesGauge, chargedGauge, quotaGauge, rateQuotaGauge, resourceGauge)
	})
)

func newGauge(name, help string, more ...string) *metrics.GaugeVec {
	opts := &metrics.GaugeOpts{Namespace: "spannerstore", Subsystem: "tenant", Name: name, Help: help}
	return metrics.NewGaugeVec(opts, append([]string{"database", "tenant"}, more...))
}

// series is one gauge of one tenant. label is the state or the resource, for the gauges that have one.
type series struct {
	gauge         *metrics.GaugeVec
	tenant, label string
}

func (s series) labels(database string) []string {
	if s.gauge == stateGauge || s.gauge == resourceGauge {
		return []string{database, s.tenant, s.label}
	}
	return []string{database, s.tenant}
}

// gauges are the values of every tenant's metrics at one moment.
type gauges map[series]float64

func (g gauges) add(t Tenant, r Report) {
	g[series{stateGauge, t.Name, t.State}] = 1
	g[series{bytesGauge, t.Name, ""}] = float64(r.Bytes)
	g[series{objectsGauge, t.Name, ""}] = float64(r.Objects)
	g[series{writesGauge, t.Name, ""}] = r.WritesPerSecond
	g[series{chargedGauge, t.Name, ""}] = float64(r.ChargedBytes())
	g[series{quotaGauge, t.Name, ""}] = float64(r.Quota.Bytes)
	g[series{rateQuotaGauge, t.Name, ""}] = float64(r.Quota.WritesPerSecond)
	for _, resource := range r.Largest {
		g[series{resourceGauge, t.Name, resource.Name}] = float64(resource.Bytes)
	}
}

// replace exports g, and removes the series that only the previous values had.
func (g gauges) replace(previous gauges, database string) {
	for s := range previous {
		if _, stays := g[s]; !stays {
			s.gauge.DeleteLabelValues(s.labels(database)...)
		}
	}
	for s, value := range g {
		s.gauge.WithLabelValues(s.labels(database)...).Set(value)
	}
}
