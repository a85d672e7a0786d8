package test

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/component-base/metrics/testutil"

	"github.com/spannerstore/spannerstore/internal/testkit/fakeserver"
)

var alertCases = flag.String("alert-cases", "", "write the metrics of each outage into this `directory`, as a test for promtool")

const scrapeInterval = 15 * time.Second

// scrapes are the samples of a database's metrics, by series.
type scrapes map[string][]string

func (s scrapes) take(t *testing.T, database string) {
	families, err := legacyregistry.DefaultGatherer.Gather()
	require.NoError(t, err)
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if !testutil.LabelsMatch(metric, map[string]string{"database": database}) {
				continue
			}
			name, value := family.GetName(), metric.GetCounter().GetValue()+metric.GetGauge().GetValue()
			if histogram := metric.GetHistogram(); histogram != nil {
				name, value = name+"_count", float64(histogram.GetSampleCount())
			}
			s[name] = append(s[name], fmt.Sprint(value))
		}
	}
}

// write gives promtool the samples, and the alerts that must be firing at each time.
func (s scrapes) write(t *testing.T, name string, firing map[time.Duration][]string) {
	type entry map[string]string
	type expectation struct {
		Expr    string           `json:"expr"`
		At      string           `json:"eval_time"`
		Samples []map[string]any `json:"exp_samples"`
	}
	var test struct {
		Interval string        `json:"interval"`
		Series   []entry       `json:"input_series"`
		Expected []expectation `json:"promql_expr_test"`
	}
	test.Interval = scrapeInterval.String()
	for metric, values := range s {
		test.Series = append(test.Series, entry{"series": metric + `{instance="a",database="db"}`, "values": strings.Join(values, " ")})
	}
	for at, alerts := range firing {
		expected := expectation{Expr: `count by (alertname) (ALERTS{alertstate="firing",severity="critical"})`, At: at.String()}
		for _, alert := range alerts {
			expected.Samples = append(expected.Samples, map[string]any{"labels": fmt.Sprintf(`{alertname=%q}`, alert), "value": 1})
		}
		test.Expected = append(test.Expected, expected)
	}
	text, err := json.Marshal(map[string]any{"rule_files": []string{"alerts.yaml"}, "evaluation_interval": test.Interval, "tests": []any{test}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(*alertCases, name+".json"), text, 0o644))
}

// `make lint` runs the alert rules on what this test scrapes.
func TestOutageIsNamedAndOverSoonAfterItsCause(t *testing.T) {
	const healthy, length = 2 * time.Minute, 4 * time.Minute
	for name, c := range map[string]struct {
		set   func(p *simulated, on bool)
		cause string
	}{
		"unreachable": {func(p *simulated, on bool) { p.network.SetDown(on) }, "connection refused"},
		"denied": {func(p *simulated, on bool) {
			p.network.Refuse(map[bool]error{true: fakeserver.ErrDenied}[on])
		}, "missing IAM permission"},
	} {
		t.Run(name, func(t *testing.T) {
			logged := captureLogs(t)
			inProduction(t, 2, func(t *testing.T, p *simulated) {
				s, samples := p.open(p.database), scrapes{}
				requests, stop := keepRequesting(t, s, time.Second)
				scrapeFor := func(d time.Duration) {
					for range d / scrapeInterval {
						samples.take(t, p.database)
						time.Sleep(scrapeInterval)
					}
				}
				scrapeFor(healthy)
				c.set(p, true)
				scrapeFor(length)
				// gRPC has lines of its own, which upstream sends to the same log.
				lines := slices.DeleteFunc(slices.Collect(strings.Lines(logged.String())), func(line string) bool { return strings.Contains(line, "[core]") })
				c.set(p, false)
				ended := time.Now()
				scrapeFor(time.Minute)
				stop()

				after, _ := requests.lastTrouble(ended)
				failures := p.counted(p.metrics().FailedBegins)
				t.Logf("in %s: %d failed transactions and %d lines; requests sent %s after its end were served", length, failures, len(lines), after)
				require.Less(t, after, 5*time.Second)
				require.Zero(t, p.counted(p.metrics().Aborts), "the outage passes for contention")
				require.Positive(t, failures)
				require.Less(t, failures, 20*int(length.Seconds()), "it did not back off")
				require.Less(t, len(lines), 30*int(length.Minutes()))
				require.Contains(t, strings.Join(lines, ""), c.cause)
				for _, line := range lines {
					require.Contains(t, line, `database="`+p.database+`"`)
				}
				if *alertCases != "" {
					samples.write(t, name, map[time.Duration][]string{
						healthy: nil, healthy + 2*time.Minute: {"SpannerstoreUnreachable", "SpannerstoreWritesFailing"}, healthy + length + 45*time.Second: nil,
					})
				}
			})
		})
	}
}
