package spannerstore

import (
	"context"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/storage"
	etcdmetrics "k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/component-base/tracing"
)

// slowCall is when a call's trace is logged.
const slowCall = 500 * time.Millisecond

// trace starts the span of a storage call.
func (s *store) trace(ctx context.Context, operation, key string, more ...attribute.KeyValue) (traced context.Context, end func()) {
	ctx, span := tracing.Start(ctx, operation+" spanner", append([]attribute.KeyValue{
		attribute.String("audit-id", audit.GetAuditIDTruncated(ctx)),
		attribute.String("key", key),
		attribute.String("group", s.resource.Group),
		attribute.String("resource", s.resource.Resource),
	}, more...)...)
	return ctx, func() { span.End(slowCall) }
}

// traceList starts a list's span, with the attributes of etcd3's.
func (s *store) traceList(ctx context.Context, key string, opts storage.ListOptions) (traced context.Context, end func()) {
	return s.trace(ctx, fmt.Sprintf("List(recursive=%t)", opts.Recursive), key,
		attribute.String("resourceVersion", opts.ResourceVersion),
		attribute.String("resourceVersionMatch", string(opts.ResourceVersionMatch)),
		attribute.Int64("limit", opts.Predicate.Limit),
		attribute.String("continue", opts.Predicate.Continue))
}

func traceEvent(ctx context.Context, event string) { tracing.SpanFromContext(ctx).AddEvent(event) }

// record feeds upstream's etcd_request_* metrics, so that existing dashboards work.
func (s *store) record(verb string, started time.Time, err error) {
	etcdmetrics.RecordEtcdRequest(verb, s.resource, err, started)
}

// observe records a call that an API request waited for, and adds its time to that
// request's audit annotation apiserver.latency.k8s.io/etcd.
func (s *store) observe(ctx context.Context, verb string, started time.Time, err error) {
	request.TrackStorageLatency(ctx, time.Since(started))
	s.record(verb, started, err)
}
