package metrics

import (
	"sync"
	"time"

	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
)

const endpointSubsystem = "endpoint"

var (
	endpointRequests = endpointCounter("requests_total", "Calls to the etcd endpoint that have ended.", "method", "code")
	endpointReceived = endpointCounter("received_bytes_total", "Bytes of the messages that the etcd endpoint received.")
	endpointSent     = endpointCounter("sent_bytes_total", "Bytes of the messages that the etcd endpoint sent.")
	endpointRefusals = endpointCounter("refusals_total", "Calls and connections that the etcd endpoint turned away.", "reason")
	endpointMemory   = metrics.NewGaugeVec(&metrics.GaugeOpts{
		Namespace: namespace, Subsystem: endpointSubsystem, Name: "memory_bytes", Help: "Memory that a tenant's connections, calls and messages are charged.",
	}, []string{"database", "tenant"})
	endpointWatches = metrics.NewGaugeVec(&metrics.GaugeOpts{
		Namespace: namespace, Subsystem: endpointSubsystem, Name: "watches", Help: "Watches open on the etcd endpoint.",
	}, []string{"database", "tenant"})
	// Buckets for each tenant would be most of a scrape.
	endpointSeconds = metrics.NewHistogramVec(&metrics.HistogramOpts{
		Namespace: namespace, Subsystem: endpointSubsystem, Name: "request_duration_seconds",
		Help: "Time that the etcd endpoint took over a call that is not a stream.", Buckets: seconds,
	}, []string{"database", "method"})

	registerEndpoint = sync.OnceFunc(func() {
		legacyregistry.MustRegister(endpointRequests, endpointReceived, endpointSent, endpointRefusals, endpointMemory, endpointWatches, endpointSeconds)
	})
)

// Tenant is the metrics of one tenant of the etcd endpoint.
type Tenant struct {
	ReceivedBytes, SentBytes metrics.CounterMetric
	Watches, MemoryBytes     metrics.GaugeMetric

	tenantID
	// tenantsLock guards the rest. calls and refusals say which series there are to delete.
	users    int
	calls    map[callOutcome]struct{}
	refusals map[string]float64
}

type tenantID struct{ database, name string }

type callOutcome struct{ method, code string }

var (
	tenantsLock sync.Mutex
	// openTenants lets the endpoints of one process share a tenant's series.
	openTenants = map[tenantID]*Tenant{}
)

// OpenTenant returns a tenant's metrics, until Close. The name is empty if it is not known, or there are no tenants.
func OpenTenant(database, name string) *Tenant {
	registerEndpoint()
	tenantsLock.Lock()
	defer tenantsLock.Unlock()
	id := tenantID{database, name}
	if openTenants[id] == nil {
		openTenants[id] = &Tenant{
			ReceivedBytes: endpointReceived.WithLabelValues(database, name),
			SentBytes:     endpointSent.WithLabelValues(database, name),
			Watches:       endpointWatches.WithLabelValues(database, name),
			MemoryBytes:   endpointMemory.WithLabelValues(database, name),
			tenantID:      id, calls: map[callOutcome]struct{}{}, refusals: map[string]float64{},
		}
	}
	openTenants[id].users++
	return openTenants[id]
}

// Close deletes a named tenant's series, once nobody has them open. Its refusals move to the series
// with no name, so that an alert still sees clients that are refused and leave between two scrapes.
func (t *Tenant) Close() {
	tenantsLock.Lock()
	defer tenantsLock.Unlock()
	t.users--
	if t.users > 0 || t.name == "" {
		return
	}
	delete(openTenants, t.tenantID)
	endpointReceived.DeleteLabelValues(t.database, t.name)
	endpointSent.DeleteLabelValues(t.database, t.name)
	endpointWatches.DeleteLabelValues(t.database, t.name)
	endpointMemory.DeleteLabelValues(t.database, t.name)
	for call := range t.calls {
		endpointRequests.DeleteLabelValues(t.database, t.name, call.method, call.code)
	}
	for reason, count := range t.refusals {
		endpointRefusals.DeleteLabelValues(t.database, t.name, reason)
		endpointRefusals.WithLabelValues(t.database, "", reason).Add(count)
	}
}

// CountCall counts a call that ended with a gRPC code.
func (t *Tenant) CountCall(method, code string) {
	endpointRequests.WithLabelValues(t.database, t.name, method, code).Inc()
	tenantsLock.Lock()
	defer tenantsLock.Unlock()
	t.calls[callOutcome{method, code}] = struct{}{}
}

// CountRefusal counts a client that was turned away. Unless its tenant's metrics are open, it is counted with no name.
func CountRefusal(database, tenant, reason string) {
	registerEndpoint()
	tenantsLock.Lock()
	defer tenantsLock.Unlock()
	if t := openTenants[tenantID{database, tenant}]; t != nil {
		t.refusals[reason]++
	} else {
		tenant = ""
	}
	endpointRefusals.WithLabelValues(database, tenant, reason).Inc()
}

// TimeCall notes how long a call took.
func (t *Tenant) TimeCall(method string, took time.Duration) {
	endpointSeconds.WithLabelValues(t.database, method).Observe(took.Seconds())
}

func endpointCounter(name, help string, more ...string) *metrics.CounterVec {
	opts := &metrics.CounterOpts{Namespace: namespace, Subsystem: endpointSubsystem, Name: name, Help: help}
	return metrics.NewCounterVec(opts, append([]string{"database", "tenant"}, more...))
}
