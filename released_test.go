package spannerstore

import (
	"maps"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/component-base/metrics/legacyregistry"

	"github.com/spannerstore/spannerstore/internal/tuning"
)

// releasedMetrics are in dashboards and alerts. Add to them at each release, and never remove one.
var releasedMetrics = []struct{ kind, labels, names string }{
	{"HISTOGRAM", "database", "commit_duration_seconds commit_batch_size watch_lag_seconds"},
	{"COUNTER", "database", "commit_aborts_total commit_unknown_outcomes_total refused_writes_total streamed_commits_total repairs_total " +
		"change_stream_errors_total replays_total hand_edits_total expired_objects_total " +
		"transaction_failures_total relists_total fetched_commits_total"},
	{"GAUGE", "database", "queued_writes change_stream_partitions watch_stall_seconds history_buffer_bytes pending_buffer_bytes expiry_backlog " +
		"unanswered_seconds"},
	{"HISTOGRAM", "database method", "endpoint_request_duration_seconds"},
	{"COUNTER", "code database method tenant", "endpoint_requests_total"},
	{"COUNTER", "database tenant", "endpoint_received_bytes_total endpoint_sent_bytes_total"},
	{"GAUGE", "database tenant", "endpoint_watches"},
}

func TestReleasedMetricsStay(t *testing.T) {
	backend := openBackend(t, Config{}, tuning.Tuning{})
	callEndpoint(t, backend)
	families, err := legacyregistry.DefaultGatherer.Gather()
	require.NoError(t, err)
	type shape struct{ kind, labels string }
	shapes := map[string]shape{}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			labels := map[string]string{}
			for _, label := range metric.GetLabel() {
				labels[label.GetName()] = label.GetValue()
			}
			if labels["database"] == backend.config.Database {
				shapes[family.GetName()] = shape{family.GetType().String(), strings.Join(slices.Sorted(maps.Keys(labels)), " ")}
			}
		}
	}
	for _, released := range releasedMetrics {
		for name := range strings.FieldsSeq(released.names) {
			require.Equal(t, shape{released.kind, released.labels}, shapes["spannerstore_"+name], name)
		}
	}
}

// callEndpoint makes the endpoint's metrics appear, which they do with its first call.
func callEndpoint(t *testing.T, backend *Backend) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	stop := backend.ServeEtcd(listener)
	defer stop()
	connection, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	defer connection.Close()
	_, err = etcdserverpb.NewKVClient(connection).Range(t.Context(), &etcdserverpb.RangeRequest{Key: []byte("/registry/a")})
	require.NoError(t, err)
}
