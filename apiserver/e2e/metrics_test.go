package e2e

import (
	"context"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/component-base/metrics/testutil"
	"sigs.k8s.io/yaml"
)

// scrape is a server's samples, by metric name.
type scrape testutil.Metrics

func (s *server) scrape(ctx context.Context, t require.TestingT) scrape {
	text, err := s.get(ctx, "/metrics")
	require.NoError(t, err)
	samples := testutil.NewMetrics()
	require.NoError(t, testutil.ParseMetrics(text, &samples))
	return scrape(samples)
}

// sum adds up a metric's samples whose labels include all of labels.
func (s scrape) sum(name string, labels map[string]string) float64 {
	var sum float64
	for _, sample := range s[name] {
		matches := true
		for label, want := range labels {
			matches = matches && string(sample.Metric[testutil.LabelName(label)]) == want
		}
		if matches {
			sum += float64(sample.Value)
		}
	}
	return sum
}

func ofResource(resource string) map[string]string { return map[string]string{"resource": resource} }

func (s scrape) hasWatchCache(resource string) bool {
	return s.sum("apiserver_watch_cache_initializations_total", ofResource(resource)) > 0
}

func (p pair) testUpstreamStorageMetrics(t *testing.T) {
	p.b.createConfigMap(t, "measured")
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		metrics := p.b.scrape(ctx, t)
		assert.Positive(t, metrics.sum("apiserver_storage_size_bytes", map[string]string{"storage_cluster_id": "etcd-0"}))
		for _, name := range []string{
			"etcd_requests_total",
			"etcd_request_duration_seconds_count",
			"apiserver_resource_objects",
			"apiserver_resource_size_estimate_bytes",
			"apiserver_storage_events_received_total",
			"apiserver_storage_list_total",
		} {
			assert.Positive(t, metrics.sum(name, ofResource("configmaps")), name)
		}
	})
}

// An alert on a metric that nothing exports never fires, and promtool cannot tell.
func (p pair) testAlertsUseExportedMetrics(t *testing.T) {
	text, err := os.ReadFile(filepath.Join(checkout, "deploy", "alerts.yaml"))
	require.NoError(t, err)
	var file struct {
		Groups []struct {
			Rules []struct{ Alert, Expr string }
		}
	}
	require.NoError(t, yaml.Unmarshal(text, &file))

	metrics := p.a.scrape(t.Context(), t)
	// The second group is for the endpoint, and has a test there.
	require.Len(t, file.Groups, 2)
	for _, group := range file.Groups[:1] {
		for _, rule := range group.Rules {
			names := metricNames(rule.Expr)
			assert.NotEmpty(t, names, rule.Alert)
			for _, name := range names {
				assert.NotEmpty(t, metrics[name], "%s uses %s, which the server does not export", rule.Alert, name)
			}
		}
	}
}

var (
	labelLists = regexp.MustCompile(`\{[^}]*\}|\b(by|without|on|ignoring|group_left|group_right)\s*\([^)]*\)`)
	snakeCase  = regexp.MustCompile(`\b[a-z]\w*_\w+\s*\(?`)
)

// metricNames finds the words with an underscore that are neither labels nor functions.
func metricNames(promQL string) []string {
	var names []string
	for _, word := range snakeCase.FindAllString(labelLists.ReplaceAllString(promQL, " "), -1) {
		if !strings.HasSuffix(word, "(") {
			names = append(names, strings.TrimSpace(word))
		}
	}
	return names
}
