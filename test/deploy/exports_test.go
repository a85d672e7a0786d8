//go:build deploy

package deploy

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"

	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/spannertest"
)

const scheduled = ",exports.schedule=@daily,exports.volume.persistentVolumeClaim.claimName=exports"

func TestScheduledExportKeepsAsManyAsItIsTold(t *testing.T) {
	database, command := "--database="+spannertest.NewDatabase(t), built(t, "spannerstore")
	run(t, command, "import", database, etcdtest.WriteSnapshot(t, []table.Row{{Key: "/blue/key", Value: []byte("value")}}))
	for _, tenants := range []bool{true, false} {
		objects, volume := render(t, scheduled+fmt.Sprint(",exports.keep=2,tenants=", tenants)), t.TempDir()
		job := decode[batchv1.CronJob](t, objects, "CronJob").Spec.JobTemplate.Spec.Template.Spec.Containers[0]
		require.Equal(t, "1Gi", job.Resources.Requests.Memory().String())
		require.Equal(t, "4Gi", job.Resources.Requests.StorageEphemeral().String())
		job.Args[slices.Index(job.Args, job.VolumeMounts[0].MountPath)] = volume
		for range 3 {
			require.Contains(t, run(t, command, append(job.Args, database)...), "verifying: 1 of 1")
		}
		kept, err := os.ReadDir(volume)
		require.NoError(t, err)
		require.Len(t, kept, 2)
		require.Contains(t, run(t, command, "verify", filepath.Join(volume, kept[1].Name())), "No problems found")
	}
}

func TestAlertFiresWhenTheLastGoodExportIsTooOld(t *testing.T) {
	objects := render(t, scheduled+",exports.maxAgeHours=2,monitoring.enabled=true,metricsFrom[0].podSelector.matchLabels.app=prometheus")
	rules, err := yaml.Marshal(decode[unstructured.Unstructured](t, objects, "PrometheusRule").Object["spec"])
	require.NoError(t, err)
	dir, job := t.TempDir(), decode[batchv1.CronJob](t, objects, "CronJob")
	require.NoError(t, os.WriteFile(filepath.Join(dir, "rules.yaml"), rules, 0o600))
	series := func(name, values string) string {
		return fmt.Sprintf(`{series: 'kube_cronjob_%s{namespace=%q,cronjob=%q}', values: %s}`, name, job.Namespace, job.Name, values)
	}
	created, cases := series("created", "0x240"), "rule_files: [rules.yaml]\ntests:\n"
	for input, firing := range map[string][2]int{
		created + "," + series("status_last_successful_time", "0+60x240"):      {0, 0},
		created + "," + series("status_last_successful_time", "0x59 3600x180"): {0, 1},
		created: {0, 1},
		"":      {1, 1},
	} {
		const check = `{expr: 'count(ALERTS{alertname="SpannerstoreExportTooOld",alertstate="firing"}) or vector(0)', eval_time: %s, exp_samples: [{labels: '{}', value: %d}]}`
		cases += fmt.Sprintf("  - {interval: 1m, input_series: [%s], promql_expr_test: ["+check+", "+check+"]}\n", input, "90m", firing[0], "230m", firing[1])
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "cases.yaml"), []byte(cases), 0o600))
	run(t, "promtool", "test", "rules", filepath.Join(dir, "cases.yaml"))
}
