package top

import (
	"encoding/json"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
)

// writer makes a write each second of virtual time.
type writer struct {
	*Tally
	t      *testing.T
	values map[string][]byte
}

func (w writer) put(key string, object storedtest.Object) {
	change := table.Change{Key: key, Kind: table.Updated, Revision: revision.FromTime(time.Now()).Last(), Previous: w.values[key], Value: object.Value()}
	if change.Previous == nil {
		change.Kind = table.Created
	}
	w.values[key] = change.Value
	w.Add(w.t.Context(), history.Change{Change: change})
	time.Sleep(time.Second)
	w.seconds++
}

func TestWritesThatAchieveNothingAreMarked(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		time.Sleep(time.Until(time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)))
		w := writer{NewTally(Options{}), t, map[string][]byte{}}
		widget := storedtest.New("example.com/v1 Widget", "one", "1")
		objects := map[string]storedtest.Object{}
		for round := range 5 {
			now := time.Now()
			for name, patch := range map[string]string{
				"stamped": fmt.Sprintf(`{status: {conditions: [{type: Ready, at: %q, message: "seen at %s"}]}}`, now.Format(time.RFC3339Nano), now),
				"unix":    fmt.Sprintf(`{metadata: {annotations: {seen: "%d"}}, status: {seen: %d}}`, now.Unix(), now.UnixMilli()),
				"growing": fmt.Sprintf(`{status: {bytes: %d, at: %q}}`, 1<<30+round, now.Format(time.RFC3339)),
			} {
				objects[name] = widget.By("operator", patch)
				w.put("/blue//registry/example.com/widgets/shop/"+name, objects[name])
			}
		}
		web := storedtest.New("apps/v1 Deployment", "web", "2").By("argocd", `{spec: {replicas: 1}}`)
		w.put("/registry/deployments/shop/web", web)
		for round := range 3 {
			for _, step := range [][2]string{{"autoscaler", fmt.Sprint("replicas: ", 5+round)}, {"pauser", fmt.Sprint("minReadySeconds: ", round+1)}, {"argocd", "replicas: 1"}} {
				web = web.By(step[0], "{spec: {"+step[1]+"}}")
				w.put("/registry/deployments/shop/web", web)
			}
		}

		r, shares := w.Report(Groups, 10), map[string]float64{}
		for _, row := range r.By[Objects] {
			shares[row.Cluster+" "+row.Name] = row.OnlyTimestamps
		}
		const widgets = "/blue//registry/ widgets.example.com/shop/"
		require.Equal(t, map[string]float64{widgets + "stamped": 0.8, widgets + "unix": 0.8, widgets + "growing": 0, "/registry/ deployments/shop/web": 0}, shares)
		require.Equal(t, []Fight{{"/registry/", "deployments/shop/web", "spec.replicas", [2]string{"argocd", "autoscaler"}, 4}}, r.Fights)
		require.Equal(t, "operator", r.By[Managers][0].Name)
		require.InDelta(t, 15.0/25, r.By[Managers][0].WritesPerSecond, 0.001)
		for _, size := range [][2]int{{80, 23}, {40, 10}, {200, 60}, {5, 1}} {
			screen := r.Screen(size[0], size[1])
			require.LessOrEqual(t, len(screen), size[1])
			for _, line := range screen {
				require.LessOrEqual(t, len(line), max(size[0], 80), line)
			}
		}
		require.Contains(t, strings.Join(r.Screen(80, 23), "\n"), "FIELD MANAGER\n    0.60")

		w.Fade(2 * time.Minute)
		require.Empty(t, w.Report(Groups, 10).By[Objects])
	})
}

func heap() uint64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc
}

func TestOneBusyObjectIsFoundAmongAMillionInBoundedMemory(t *testing.T) {
	objects, before := &ranking{counts: map[subject]*count{}}, heap()
	for i := range 1_000_000 {
		objects.of(subject{"/registry/", fmt.Sprint("events/shop/flood-", i)}).writes++
		if i%4000 == 0 {
			objects.of(subject{"/registry/", "busy"}).writes++
		}
	}
	require.LessOrEqual(t, len(objects.counts), 2*kept)
	require.Less(t, heap(), before+16<<20)
	require.Equal(t, "busy", objects.heaviest()[0].name)
	require.EqualValues(t, 250, objects.heaviest()[0].writes)
}

func BenchmarkAMillionKeys(b *testing.B) {
	value := storedtest.New("v1 Event", "flood", "1").By("operator", `{message: again}`).Value()
	for b.Loop() {
		tally, before := NewTally(Options{}), heap()
		for i := range 1_000_000 {
			change := table.Change{Key: fmt.Sprintf("/registry/events/n%d/flood-%[1]d", i), Kind: table.Created, Revision: revision.FromTime(time.Now()).Last(), Value: value}
			tally.Add(b.Context(), history.Change{Change: change})
		}
		b.ReportMetric(float64(heap()-before)/(1<<20), "MiB-kept")
		runtime.KeepAlive(tally)
	}
}

// The manual's table has 680 to 1,600 units and 500 to 1,500 dollars for 1,000 nodes that each make these writes in an hour.
func TestTheEstimateIsThatOfTheManual(t *testing.T) {
	text, err := os.ReadFile("../../../../testdata/cluster-mix.json")
	require.NoError(t, err)
	var mix map[string]struct{ Creates, Updates, Deletes, Bytes int }
	require.NoError(t, json.Unmarshal(text, &mix))
	tally, written := NewTally(Options{}), 0
	for resource, writes := range mix {
		value := make([]byte, writes.Bytes)
		for kind, times := range map[table.Kind]int{table.Created: writes.Creates, table.Updated: writes.Updates, table.Deleted: writes.Deletes} {
			change := table.Change{Key: "/registry/" + resource + "/a", Kind: kind}
			if kind != table.Created {
				change.Previous = value
			}
			if kind != table.Deleted {
				change.Value = value
			}
			for range times {
				// In the manual's counts, four writes share a commit.
				change.Revision = revision.New(revision.Timestamp(1+written/4), 0, written%4)
				tally.Add(t.Context(), history.Change{Change: change})
				written++
			}
		}
	}
	tally.seconds = 3600.0 / 1000
	r := tally.Report(nil, 1)
	require.InEpsilonSlice(t, []float64{680, 1600, 500, 1500}, []float64{r.Units.Low, r.Units.High, r.Dollars.Low, r.Dollars.High}, 0.1)
	tally.options.InEtcd = true
	require.Greater(t, tally.Report(nil, 1).Units.High, r.Units.High, "each write may need a commit of its own")
}
