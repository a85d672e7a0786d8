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

	database, name string
}

// ForTenant returns a tenant's metrics. The name is empty on an endpoint without tenants.
func ForTenant(database, name string) *Tenant {
	registerEndpoint()
	return &Tenant{
		ReceivedBytes: endpointReceived.WithLabelValues(database, name),
		SentBytes:     endpointSent.WithLabelValues(database, name),
		Watches:       endpointWatches.WithLabelValues(database, name),
		MemoryBytes:   endpointMemory.WithLabelValues(database, name),
		database:      database, name: name,
	}
}

// CountCall counts a call that ended with a gRPC code.
func (t *Tenant) CountCall(method, code string) {
	endpointRequests.WithLabelValues(t.database, t.name, method, code).Inc()
}

// CountRefusal counts a client that was turned away. The tenant is empty if it is not known.
func CountRefusal(database, tenant, reason string) {
	registerEndpoint()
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
