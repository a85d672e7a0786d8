package spannerstore

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"k8s.io/apiserver/pkg/audit"
	etcdmetrics "k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/component-base/tracing"
)

// slowCall is when a call's trace is logged.
const slowCall = 500 * time.Millisecond

// trace starts the span of a storage call.
func (s *store) trace(ctx context.Context, operation, key string) (traced context.Context, end func()) {
	ctx, span := tracing.Start(ctx, operation+" spanner",
		attribute.String("audit-id", audit.GetAuditIDTruncated(ctx)),
		attribute.String("key", key),
		attribute.String("group", s.resource.Group),
		attribute.String("resource", s.resource.Resource))
	return ctx, func() { span.End(slowCall) }
}

func traceEvent(ctx context.Context, event string) { tracing.SpanFromContext(ctx).AddEvent(event) }

// record feeds upstream's etcd_request_* metrics, so that existing dashboards work.
func (s *store) record(verb string, started time.Time, err error) {
	etcdmetrics.RecordEtcdRequest(verb, s.resource, err, started)
}
