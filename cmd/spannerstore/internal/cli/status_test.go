package cli

import (
	"strings"
	"testing"
	"time"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/spannertest"
)

func (o operator) applyDDL(statement string) {
	o.t.Helper()
	admin, err := database.NewDatabaseAdminClient(o.t.Context())
	require.NoError(o.t, err)
	defer admin.Close()
	operation, err := admin.UpdateDatabaseDdl(o.t.Context(), &databasepb.UpdateDatabaseDdlRequest{Database: o.database, Statements: []string{statement}})
	require.NoError(o.t, err)
	require.NoError(o.t, operation.Wait(o.t.Context()))
}

func TestStatusCounts(t *testing.T) {
	o, store := newCluster(t)
	floor, err := maintain.Reset(t.Context(), store, "a test")
	require.NoError(t, err)
	last, err := store.Write(t.Context(), kv.Write{Key: "/registry/events/default/brief", TTL: time.Second})
	require.NoError(t, err)

	var status statusReport
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		status = parse[statusReport](t, o.run("status", "-o", "json"))
		assert.Equal(c, 1, status.Data.ExpiryBacklog)
	}, time.Minute, 500*time.Millisecond)
	require.Empty(t, status.Problems)
	require.Equal(t, schema.Version, status.SchemaVersion)
	require.Equal(t, momentOf(last.Revision), status.Data.Current)
	require.Equal(t, momentOf(floor), status.Data.Floor)
	require.EqualValues(t, 1, status.Data.Elsewhere)
	require.Contains(t, status.Data.Resources, resourceUsage{"secrets", 1, int64(len("/registry/secrets/default/token" + ciphertext))})
	require.Regexp(t, `(?s)\npods +3 .*\nall under /registry/ +10 `, o.run("status"))
}

func TestStatusNamesTheClustersThatExist(t *testing.T) {
	o := operator{t: t, database: spannertest.NewDatabase(t)}
	store := o.store()
	put(t, store, "/kubernetes.io/namespaces/default", "12345")
	put(t, store, "/kubernetes.io/pods/default/web", "12345")
	put(t, store, "/teams/a/namespaces/default", "")

	status := parse[statusReport](t, o.run("status", "-o", "json"))
	require.Equal(t, []clusterUsage{{"/kubernetes.io/", 2, 33 + 31 + 10, engine.Serving}, {"/teams/a/", 1, 27, engine.Serving}}, status.Data.Clusters)
	require.Regexp(t, `\nCLUSTER +OBJECTS +SIZE +STATE\n/kubernetes.io/ +2 +74 B +serving\n`, o.run("status", "--prefix", "/teams/a"))

	status = parse[statusReport](t, o.fails("needs attention", "status", "--prefix", "/registry", "-o", "json"))
	require.Equal(t, []string{"there are no objects under /registry/, but there are under /kubernetes.io/, /teams/a/: name one with --prefix"}, status.Problems)
}

func TestStatusGivesFixesThatWork(t *testing.T) {
	o, store := newCluster(t)
	problem := func(args ...string) string {
		status := parse[statusReport](t, o.fails("needs attention", append([]string{"status", "-o", "json"}, args...)...))
		require.Len(t, status.Problems, 1)
		return status.Problems[0]
	}
	_, statement, found := strings.Cut(problem("--min-retention", "2d"), "apply the DDL ")
	require.True(t, found)
	require.Contains(t, statement, "version_retention_period = '48h'")
	// The emulator takes the option, but leaves it out of the information schema.
	o.applyDDL(statement)

	o.applyDDL("DROP CHANGE STREAM " + schema.ChangeStream)
	require.Contains(t, problem(), "without "+schema.ChangeStream+": run `spannerstore init")
	o.run("init")
	o.run("status")

	enginetest.Connect(t, o.database).Claim("/staging/", engine.Importing)
	require.Contains(t, problem(), "an import into /staging/ has not finished")
	require.Contains(t, o.run("import", "--abort"), "/staging/")
	o.run("status")
}

// These states take hours to reach, or are ones that the emulator refuses.
func TestProblemsOfAge(t *testing.T) {
	now := revision.FromTime(time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC))
	ago := func(d time.Duration) revision.Revision { return now.Add(-d).Last() }
	const day = 24 * time.Hour
	expired := []table.Row{{Revision: ago(2 * time.Hour), TTL: time.Hour}}
	for name, test := range map[string]struct {
		versions, changes string
		minimum           time.Duration
		heads             kv.Heads
		expiring          []table.Row
		want              string
	}{
		"long versions, compacted":   {"7d", "1d", 0, kv.Heads{Revision: ago(0), Floor: ago(time.Hour)}, nil, ""},
		"long versions, uncompacted": {"7d", "1d", 0, kv.Heads{Revision: ago(0), Origin: ago(2 * day)}, nil, "(retention_period = '168h')"},
		"as long as asked":           {"48h", "1d", 2 * day, kv.Heads{}, nil, ""},
		"short versions":             {"600s", "1d", 0, kv.Heads{}, nil, "(version_retention_period = '1h')"},
		"short changes":              {"1h", "30m", 0, kv.Heads{}, nil, "(retention_period = '24h')"},
		"expiry stuck":               {"1h", "1d", 0, kv.Heads{Revision: ago(0)}, expired, "are still there"},
		"servers stopped":            {"1h", "1d", 0, kv.Heads{Revision: ago(90 * time.Minute)}, expired, ""},
		"just imported":              {"1h", "1d", 0, kv.Heads{Revision: ago(0), Reset: ago(time.Second)}, expired, ""},
	} {
		seen := observations{heads: &test.heads, expiring: test.expiring, schema: schema.State{
			Version: schema.Version, StreamWatchesTable: true,
			DatabaseOptions: map[string]string{"version_retention_period": test.versions},
			StreamOptions:   map[string]string{"retention_period": test.changes, "value_capture_type": "NEW_ROW_AND_OLD_VALUES"},
		}}
		problems := seen.problems(test.minimum)
		if test.want == "" {
			require.Empty(t, problems, name)
			continue
		}
		require.Len(t, problems, 1, name)
		require.Contains(t, problems[0], test.want, name)
	}
}
