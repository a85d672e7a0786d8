package cli

import (
	"context"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/budget"
)

const (
	// mostMetricsConnections is for all of --listen-metrics-urls together.
	mostMetricsConnections = 32
	metricsHeaderBytes     = 16 << 10
)

// metricsListener is one of --listen-metrics-urls.
type metricsListener struct {
	net.Listener
	// local is set if only this machine can connect.
	local bool
}

// maySeeMetrics also decides who is told why the replica is not ready. Both can name any tenant.
func (o *serveOptions) maySeeMetrics(listener metricsListener, request *http.Request) bool {
	switch {
	case o.listening.insecureMetrics:
		return true
	case request.TLS == nil || len(request.TLS.VerifiedChains) == 0:
		return listener.local
	case o.endpoint.Tenants:
		return slices.Contains(o.endpoint.AdminNames, request.TLS.VerifiedChains[0][0].Subject.CommonName)
	default:
		return true
	}
}

// metricsHandler leaves the health checks open, as a kubelet or a load balancer has no certificate.
func (o *serveOptions) metricsHandler(listener metricsListener, endpoint *spannerstore.EtcdEndpoint) http.Handler {
	forOperator := endpoint.OperatorHandler()
	forAnyone := endpoint.HealthHandler()
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		switch {
		case o.maySeeMetrics(listener, request):
			forOperator.ServeHTTP(w, request)
		case request.URL.Path == "/metrics":
			http.Error(w, "the metrics need a listener on loopback, an operator's certificate, or --insecure-metrics", http.StatusForbidden)
		default:
			forAnyone.ServeHTTP(w, request)
		}
	})
}

// newMetricsConnections gives an old connection no time to finish, so that strangers cannot make a probe wait.
func newMetricsConnections() *budget.Connections {
	return budget.NewConnections(mostMetricsConnections, 0)
}

// newMetricsServer bounds what a stranger can make the replica hold, and for how long.
func newMetricsServer(ctx context.Context, handler http.Handler, connections *budget.Connections) *http.Server {
	// With HTTP/2, one connection could hold many requests.
	protocols := &http.Protocols{}
	protocols.SetHTTP1(true)
	return &http.Server{
		Handler:        handler,
		Protocols:      protocols,
		MaxHeaderBytes: metricsHeaderBytes,
		ReadTimeout:    10 * time.Second,
		WriteTimeout:   time.Minute,
		IdleTimeout:    time.Minute,
		ConnState: func(conn net.Conn, state http.ConnState) {
			switch state {
			case http.StateNew:
				connections.Admit(ctx, conn)
			case http.StateClosed:
				connections.Release(conn)
			default:
			}
		},
	}
}
