package cli

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/top"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/spannertest"
)

// rewrite has an operator stamp one object again and again, and somebody write a large one once.
func rewrite(times int, put func(key, value string)) {
	for i := range times {
		put(settingsKey, string(configMap("settings").By("stamper", fmt.Sprintf(`{data: {at: %q}}`, time.Unix(int64(i), 0).UTC().Format(time.RFC3339))).Value()))
	}
	put("/other/secrets/big/\x1b[2J", strings.Repeat("x", 1<<20))
}

func requireRewrites(t *testing.T, r topReport, times int64) {
	t.Helper()
	busiest := r.By[top.Objects][0]
	require.Equal(t, []any{"/registry/", "configmaps/shop/settings", times}, []any{busiest.Cluster, busiest.Name, busiest.Writes})
	require.InDelta(t, float64(times-1)/float64(times), busiest.OnlyTimestamps, 0.001)
	require.InEpsilon(t, float64(times)/r.Seconds, busiest.WritesPerSecond, 0.001)
	require.Less(t, r.Units.Low, r.Units.High)
}

func TestTopFindsTheObjectThatIsRewritten(t *testing.T) {
	o, store := newCluster(t)
	since := fmt.Sprint(put(t, store, "/registry/health", "").Revision)
	rewrite(250, func(key, value string) { put(t, store, key, value) })
	r := parse[topReport](t, o.run("top", "--since", since, "-o", "json"))
	requireRewrites(t, r, 250)
	require.EqualValues(t, 251, r.Writes)
	require.Len(t, r.By[top.Clusters], 2)

	require.Regexp(t, `OBJECT\n.* /other/ "secrets/big/\\x1b\[2J"\n$`, o.run("top", "--by", "objects", "--sort", "bytes", "--limit", "1"))
	require.EqualValues(t, 1, parse[topReport](t, o.run("top", "--prefix", "/other", "-o", "json")).Writes)
	require.EqualValues(t, 250, parse[topReport](t, o.run("top", "-n", "shop", "--since", "2d", "-o", "json")).Writes)
	o.fails("there are no objects under /typo/", "top", "--prefix", "/typo")
	o.fails("is none of cluster", "top", "--by", "user")

	status := parse[statusReport](t, o.run("status", "-o", "json")).Data
	require.Positive(t, *status.WritesPerSecond)
	o.run("history", "--since", status.UndoReachesBackTo.Format(time.RFC3339Nano))
	require.Contains(t, operator{t: t, database: spannertest.NewDatabase(t)}.run("top"), "0.00 writes/s")
}

func TestTopMeasuresAnEtcdWithNoDatabase(t *testing.T) {
	t.Setenv(databaseVariable, "")
	etcd, out := etcdtest.Start(t), &strings.Builder{}
	etcd.Set(t, "/registry/before", "")
	cmd := New()
	cmd.SetArgs([]string{"top", "--from-etcd", etcd.URL, "--since", "1s", "-o", "json"})
	cmd.SetOut(out)
	cmd.SetErr(&onOutput{text: "Listening", run: func() { rewrite(20, func(key, value string) { etcd.Set(t, key, value) }) }})
	require.NoError(t, cmd.ExecuteContext(t.Context()))
	r := parse[topReport](t, out.String())
	requireRewrites(t, r, 20)
	require.EqualValues(t, 21, r.Writes)
}
