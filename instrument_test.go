package spannerstore

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/component-base/metrics/testutil"

	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
)

// simulatedStore returns a store of pods on a fake with production's latency.
func simulatedStore(t *testing.T, hooks Hooks) (*fakespanner.Spanner, *store) {
	fake := fakespanner.New(fakespanner.Production)
	return fake, newStore(t, openOn(t, fake.Connect("server")), storagebackend.Config{Prefix: "/registry"}, "/pods/", hooks)
}

// listTotal adds up a metric of lists of pods: a counter's values, or a histogram's observations.
func listTotal(t *testing.T, name string) (total float64) {
	families, err := legacyregistry.DefaultGatherer.Gather()
	require.NoError(t, err)
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if family.GetName() == name && testutil.LabelsMatch(metric, map[string]string{"operation": "list", "resource": "pods"}) {
				total += metric.GetCounter().GetValue() + metric.GetHistogram().GetSampleSum()
			}
		}
	}
	return total
}

func TestStorageLatencyIsAuditedWithoutDecoding(t *testing.T) {
	testkit.QuietLogs(t)
	testkit.InVirtualTime(t, func(t *testing.T) {
		slowly := Hooks{ListItemDecoded: func(context.Context, runtime.Object, string, int64) { time.Sleep(time.Second) }}
		_, s := simulatedStore(t, slowly)
		key := pods.Key("a")
		audited := func(call func(context.Context) error) (storageTime, whole time.Duration) {
			ctx, started := request.WithLatencyTrackers(t.Context()), time.Now()
			require.NoError(t, call(ctx))
			storageTime, err := time.ParseDuration(request.AuditAnnotationsFromLatencyTrackers(ctx)["apiserver.latency.k8s.io/etcd"])
			require.NoError(t, err)
			return storageTime, time.Since(started)
		}

		before := listTotal(t, "etcd_request_duration_seconds")
		pods.Create(t, s, "listed", "")
		waited, whole := audited(func(ctx context.Context) error {
			return s.GetList(ctx, "/pods/", pods.Everything(""), &example.PodList{})
		})
		require.Equal(t, whole-time.Second, waited)
		require.InDelta(t, waited.Seconds(), listTotal(t, "etcd_request_duration_seconds")-before, 1e-6)

		for _, call := range []func(context.Context) error{
			func(ctx context.Context) error { return s.Create(ctx, key, pods.Pod("a", ""), nil, 0) },
			func(ctx context.Context) error { return s.Get(ctx, key, storage.GetOptions{}, &example.Pod{}) },
			func(ctx context.Context) error {
				return s.GuaranteedUpdate(ctx, key, &example.Pod{}, false, nil, pods.ReplaceWith(pods.Pod("a", "new"), 0), nil)
			},
			func(ctx context.Context) error {
				return s.Delete(ctx, key, &example.Pod{}, nil, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{})
			},
			func(ctx context.Context) error { _, err := s.GetCurrentResourceVersion(ctx); return err },
		} {
			waited, whole := audited(call)
			require.Equal(t, whole, waited)
		}
	})
}

func TestListCountsAFailedReadOfTheHeads(t *testing.T) {
	testkit.QuietLogs(t)
	testkit.InVirtualTime(t, func(t *testing.T) {
		fake, s := simulatedStore(t, Hooks{})
		requests, failures := listTotal(t, "etcd_requests_total"), listTotal(t, "etcd_request_errors_total")
		pods.List(t, s)
		fake.SetFaults(fakespanner.Faults{FailRead: 1})
		require.Error(t, s.GetList(t.Context(), "/pods/", pods.Everything(""), &example.PodList{}))
		require.Equal(t, requests+2, listTotal(t, "etcd_requests_total"))
		require.Equal(t, failures+1, listTotal(t, "etcd_request_errors_total"))
	})
}

func TestListSpanHasUpstreamsAttributes(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		_, s := simulatedStore(t, Hooks{})
		spans := tracetest.NewSpanRecorder()
		ctx, parent := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer("test").Start(t.Context(), "request")
		defer parent.End()
		opts := pods.Everything(pods.Create(t, s, "a", "").ResourceVersion)
		opts.ResourceVersionMatch, opts.Predicate.Limit = metav1.ResourceVersionMatchExact, 7
		require.NoError(t, s.GetList(ctx, "/pods/", opts, &example.PodList{}))

		require.Len(t, spans.Ended(), 1)
		require.Equal(t, "List(recursive=true) spanner", spans.Ended()[0].Name())
		require.Subset(t, spans.Ended()[0].Attributes(), []attribute.KeyValue{
			attribute.String("audit-id", ""), attribute.String("key", "/pods/"), attribute.String("resourceVersion", opts.ResourceVersion),
			attribute.String("resourceVersionMatch", "Exact"), attribute.Int("limit", 7), attribute.String("continue", ""),
		})
	})
}
