package spannerstore

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/component-base/metrics/legacyregistry"

	"github.com/spannerstore/spannerstore/internal/tuning"
)

// releasedMetrics are in dashboards and alerts. Add to them at each release, and never remove one.
var releasedMetrics = map[string]string{
	"HISTOGRAM": "commit_duration_seconds commit_batch_size watch_lag_seconds",
	"COUNTER": "commit_aborts_total commit_unknown_outcomes_total refused_writes_total streamed_commits_total repairs_total " +
		"change_stream_errors_total replays_total hand_edits_total expired_objects_total",
	"GAUGE": "queued_writes change_stream_partitions watch_stall_seconds history_buffer_bytes pending_buffer_bytes expiry_backlog",
}

func TestReleasedMetricsStay(t *testing.T) {
	backend := openBackend(t, Config{}, tuning.Tuning{})
	families, err := legacyregistry.DefaultGatherer.Gather()
	require.NoError(t, err)
	kinds := map[string]string{}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if labels := metric.GetLabel(); len(labels) == 1 && labels[0].GetName() == "database" && labels[0].GetValue() == backend.config.Database {
				kinds[family.GetName()] = family.GetType().String()
			}
		}
	}
	for kind, names := range releasedMetrics {
		for name := range strings.FieldsSeq(names) {
			require.Equal(t, kind, kinds["spannerstore_"+name], name)
		}
	}
}
