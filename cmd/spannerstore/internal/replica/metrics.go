package replica

import (
	"context"
	"errors"
	"net"
	"net/http"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/budget"
)

const (
	// mostMetricsConnections is for all of --listen-metrics-urls together.
	mostMetricsConnections = 32
	metricsHeaderBytes     = 16 << 10
)

// maySeeMetrics also decides who is told why the replica is not ready. Both can name any tenant.
func (c *Config) maySeeMetrics(at address, request *http.Request) bool {
	switch {
	case c.InsecureMetrics:
		return true
	case request.TLS == nil || len(request.TLS.VerifiedChains) == 0:
		return at.local
	case c.Endpoint.Tenants:
		return slices.Contains(c.Endpoint.AdminNames, request.TLS.VerifiedChains[0][0].Subject.CommonName)
	default:
		return true
	}
}

// metricsHandler leaves the health checks open, as a kubelet or a load balancer has no certificate.
func (c *Config) metricsHandler(at address, endpoint *spannerstore.EtcdEndpoint) http.Handler {
	if c.openToStrangers(at) && !c.InsecureMetrics {
		klog.InfoS("Serving only the health checks, since anyone can connect and --insecure-metrics is not set", "url", at.scheme+"://"+at.place)
	}
	forOperator := endpoint.OperatorHandler()
	forAnyone := endpoint.HealthHandler()
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		switch {
		case c.maySeeMetrics(at, request):
			forOperator.ServeHTTP(w, request)
		case request.URL.Path == "/metrics":
			http.Error(w, "the metrics need a listener on loopback, an operator's certificate, or --insecure-metrics", http.StatusForbidden)
		default:
			forAnyone.ServeHTTP(w, request)
		}
	})
}

// serveMetrics bounds the memory that a stranger can take, and for how long. It returns when ctx ends.
func serveMetrics(ctx context.Context, l listener, handler http.Handler, connections *budget.Connections) error {
	// With HTTP/2, one connection could carry many requests.
	protocols := &http.Protocols{}
	protocols.SetHTTP1(true)
	server := &http.Server{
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
	context.AfterFunc(ctx, func() { _ = server.Close() }) // It can fail only to close the listener.
	if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
