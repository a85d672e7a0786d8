package cli

import (
	"strings"
	"testing"
	"time"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/status"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/maintain"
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
	last, err := store.Write(t.Context(), table.Write{Key: "/registry/events/default/brief", TTL: time.Second})
	require.NoError(t, err)

	var shown statusReport
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		shown = parse[statusReport](t, o.run("status", "-o", "json"))
		assert.Equal(c, 1, shown.Data.ExpiryBacklog)
	}, time.Minute, 500*time.Millisecond)
	require.Empty(t, shown.Problems)
	require.Equal(t, schema.Version, shown.SchemaVersion)
	require.Equal(t, momentOf(last.Revision), shown.Data.Current)
	require.Equal(t, momentOf(floor), shown.Data.Floor)
	require.EqualValues(t, 1, shown.Data.Elsewhere)
	require.Contains(t, shown.Data.Resources, status.Resource{Resource: "secrets", Objects: 1, Bytes: int64(len("/registry/secrets/default/token" + ciphertext))})
	require.Regexp(t, `(?s)\npods +3 .*\nall under /registry/ +10 `, o.run("status"))
}

func TestStatusNamesTheClustersThatExist(t *testing.T) {
	o := operator{t: t, database: spannertest.NewDatabase(t)}
	store := o.store()
	put(t, store, "/kubernetes.io/namespaces/default", "12345")
	put(t, store, "/kubernetes.io/pods/default/web", "12345")
	put(t, store, "/teams/a/namespaces/default", "")

	shown := parse[statusReport](t, o.run("status", "-o", "json"))
	require.Equal(t, []status.Cluster{
		{Prefix: "/kubernetes.io/", Objects: 2, Bytes: 33 + 31 + 10, State: engine.Serving}, {Prefix: "/teams/a/", Objects: 1, Bytes: 27, State: engine.Serving},
	}, shown.Data.Clusters)
	require.Regexp(t, `\nCLUSTER +OBJECTS +SIZE +STATE\n/kubernetes.io/ +2 +74 B +serving\n`, o.run("status", "--prefix", "/teams/a"))

	shown = parse[statusReport](t, o.fails("needs attention", "status", "--prefix", "/registry", "-o", "json"))
	require.Equal(t, []string{"there are no objects under /registry/, but there are under /kubernetes.io/, /teams/a/: name one with --prefix"}, shown.Problems)
}

func TestStatusNamesAClusterThatIsStillInEtcd(t *testing.T) {
	o := operator{t: t, database: spannertest.NewDatabase(t)}
	require.NoError(t, enginetest.Connect(t, o.database).Inspect("/registry/").Await(t.Context()))
	require.Contains(t, o.fails("needs attention", "status"), "is still in an etcd")
	o.run("open", "--prefix=/registry", "--yes")
	o.run("status")
}

func TestStatusGivesFixesThatWork(t *testing.T) {
	o, _ := newCluster(t)
	problem := func(args ...string) string {
		shown := parse[statusReport](t, o.fails("needs attention", append([]string{"status", "-o", "json"}, args...)...))
		require.Len(t, shown.Problems, 1)
		return shown.Problems[0]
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
