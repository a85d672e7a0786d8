package etcdapi

import (
	"net"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"
	"k8s.io/utils/lru"

	"github.com/spannerstore/spannerstore/internal/metrics"
)

// reason is why a client was refused. It is a label of a metric.
type reason string

const (
	reasonTLS        reason = "tls"
	reasonPermission reason = "permission"
	reasonState      reason = "state"
	reasonSpace      reason = "space"
	reasonRate       reason = "rate"
	reasonLimit      reason = "limit"
	reasonMemory     reason = "memory"
	reasonStalled    reason = "stalled"
)

const (
	// One client is logged once in refusalInterval for each reason, and all together refusalLines times a second.
	refusalInterval    = time.Minute
	refusalLines       = 10
	refusalsRemembered = 4096
)

// refusalLog counts and logs the clients that are turned away.
type refusalLog struct {
	log klog.Logger
	// logged has when each refusedClient was last logged.
	logged *lru.Cache
	lines  *rate.Limiter
}

type refusedClient struct {
	host, tenant string
	reason       reason
}

func newRefusalLog(log klog.Logger) *refusalLog {
	return &refusalLog{log: log, logged: lru.New(refusalsRemembered), lines: rate.NewLimiter(refusalLines, 10*refusalLines)}
}

func (r *refusalLog) note(c *connection, why reason, cause error) {
	address := c.RemoteAddr().String()
	client := refusedClient{reason: why}
	client.host, _, _ = net.SplitHostPort(address) // A unix socket has none.
	if c.tenant != nil {
		client.tenant = c.tenant.name
	}
	metrics.CountRefusal(c.server.engine.Database(), client.tenant, string(why))
	if last, known := r.logged.Get(client); known && time.Since(last.(time.Time)) < refusalInterval || !r.lines.Allow() {
		return
	}
	r.logged.Add(client, time.Now())
	r.log.Info("A client was refused", "address", address, "tenant", client.tenant, "reason", why, "cause", cause.Error())
}
