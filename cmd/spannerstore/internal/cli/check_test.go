package cli

import (
	"context"
	"io"
	"path/filepath"
	"testing"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/check"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/spannertest"
)

// checkAtAnySpeed keeps a busy machine out of the result.
func checkAtAnySpeed(more ...string) []string {
	return append([]string{"check", "--max-read-latency=1m", "--max-commit-latency=1m", "--max-stream-delay=1m"}, more...)
}

// onlyProblem requires that check fails for one reason, and returns its finding.
func (o operator) onlyProblem(want check.Name, flags ...string) *check.Finding {
	o.t.Helper()
	report := parse[check.Report](o.t, o.fails("needs attention", checkAtAnySpeed(append(flags, "-o", "json")...)...))
	require.Equal(o.t, []check.Name{want}, report.Problems(), "%+v", report.Findings)
	return report.Finding(want)
}

func keysBesideLanes(t *testing.T, store *kv.Store) (keys []string) {
	_, err := store.Client().Read(t.Context(), table.Read{Ranges: []table.Range{{Start: table.System.Start}}}, func(row table.Row) error {
		if _, lane := table.LaneOf(row.Key); !lane {
			keys = append(keys, row.Key)
		}
		return nil
	})
	require.NoError(t, err)
	return keys
}

func TestCheckPassesBesideAServerThatNoticesNothing(t *testing.T) {
	o := operator{t: t, database: spannertest.NewDatabase(t)}
	backend, err := spannerstore.Open(t.Context(), spannerstore.Config{Database: o.database, Poller: spannerstore.PollerFollow})
	require.NoError(t, err)
	defer backend.Close()
	config := storagebackend.Config{Prefix: "/registry", Codec: pods.Codec}
	served, destroy, err := backend.Create(*config.ForResource(pods.Resource), pods.New, pods.NewList, "/pods/")
	require.NoError(t, err)
	defer destroy()
	watcher := pods.Watch(t, served, pods.Everything(pods.Create(t, served, "before", "").ResourceVersion))
	before := keysBesideLanes(t, o.store())

	report := parse[check.Report](t, o.run(checkAtAnySpeed("-o", "json")...))
	for _, finding := range report.Findings {
		// The emulator sends its stream every 100 ms.
		if finding.Name != check.StreamDelay || finding.Status != check.Warning {
			require.Equal(t, check.OK, finding.Status, finding)
		}
		require.NotEmpty(t, finding.Detail, finding)
	}
	require.Equal(t, before, keysBesideLanes(t, o.store()))
	pods.RequireEvent(t, watcher, watch.Added, pods.Create(t, served, "after", ""))
}

func TestInterruptedCheckLeavesNothing(t *testing.T) {
	o, proxy := operator{t: t, database: spannertest.NewDatabase(t)}, testkit.StartProxy(t)
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	proxy.Inject(func(call faultproxy.Call) faultproxy.Fault {
		if call.Method == "Commit" {
			interrupt()
		}
		return faultproxy.Fault{}
	})
	cmd := New()
	cmd.SetArgs(checkAtAnySpeed("--database", o.database, "--spanner-endpoint", proxy.Host))
	cmd.SetOut(io.Discard)
	cmd.SetErr(io.Discard)
	require.ErrorContains(t, cmd.ExecuteContext(ctx), "interrupted")
	require.Empty(t, keysBesideLanes(t, o.store()))
}

func TestCheckFindsWhatIsWrongWithTheDatabase(t *testing.T) {
	o := operator{t: t, database: spannertest.DatabaseName(t)}
	require.Contains(t, o.onlyProblem(check.Connection).Detail, "does not exist")
	o.run("init")
	require.Contains(t, o.onlyProblem(check.VersionRetention, "--min-retention=2d").Fix, "'48h'")
	o.applyDDL("DROP CHANGE STREAM " + schema.ChangeStream)
	require.Regexp(t, `(?s)\nschema +problem .*\nread-latency +skipped.*\nTo fix schema: run .spannerstore init`, o.fails("needs attention", "check"))
}

func TestPostgreSQLDialectIsNamed(t *testing.T) {
	existing, err := spannerdb.ParseName(spannertest.NewDatabase(t))
	require.NoError(t, err)
	name, err := spannerdb.ParseName(spannertest.DatabaseName(t))
	require.NoError(t, err)
	admin, err := database.NewDatabaseAdminClient(t.Context())
	require.NoError(t, err)
	defer admin.Close()
	operation, err := admin.CreateDatabase(t.Context(), &databasepb.CreateDatabaseRequest{
		Parent: existing.InstanceName(), CreateStatement: `CREATE DATABASE "` + name.Database + `"`, DatabaseDialect: databasepb.DatabaseDialect_POSTGRESQL,
	})
	require.NoError(t, err)
	_, err = operation.Wait(t.Context())
	require.NoError(t, err)

	const fix = "--database-dialect=GOOGLE_STANDARD_SQL"
	o := operator{t: t, database: name.String()}
	require.Contains(t, o.onlyProblem(check.Dialect).Fix, fix)
	o.fails(fix, "init")
	_, err = spannerstore.Open(t.Context(), spannerstore.Config{Database: o.database})
	require.ErrorIs(t, err, schema.ErrUnusable)
	require.ErrorContains(t, err, fix)
}

func TestEachRefusalHasItsOwnFixWithoutDDLRights(t *testing.T) {
	missing := func(permission string) string {
		return "Caller is missing IAM permission " + permission + " on resource."
	}
	for name, test := range map[string]struct {
		refused      func(faultproxy.Call) bool
		message, fix string
	}{
		"scope":  {func(faultproxy.Call) bool { return true }, "Request had insufficient authentication scopes.", "--scopes=cloud-platform"},
		"query":  {func(c faultproxy.Call) bool { return c.Tag == "schema" }, missing("spanner.databases.select"), "roles/spannerstoreServer"},
		"read":   {func(c faultproxy.Call) bool { return c.Method == "StreamingRead" }, missing("spanner.databases.read"), "roles/spannerstoreServer"},
		"commit": {func(c faultproxy.Call) bool { return c.Method == "Commit" }, missing("spanner.databases.write"), "roles/spannerstoreServer"},
		"stream": {func(c faultproxy.Call) bool { return c.Tag == "changes" }, missing("spanner.databases.select"), "roles/spannerstoreServer"},
		"begin": {func(c faultproxy.Call) bool { return c.Tag == "write" || c.Method == "BeginTransaction" },
			missing("spanner.databases.beginOrRollbackReadWriteTransaction"), "roles/spannerstoreServer"},
	} {
		t.Run(name, func(t *testing.T) {
			o, proxy := operator{t: t, database: spannertest.NewDatabase(t)}, testkit.StartProxy(t)
			proxy.Inject(func(call faultproxy.Call) faultproxy.Fault {
				if test.refused(call) {
					return faultproxy.Fault{Refuse: status.Error(codes.PermissionDenied, test.message)}
				}
				return faultproxy.Fault{}
			})
			finding := o.onlyProblem(check.Permissions, "--spanner-endpoint", proxy.Host)
			require.Contains(t, finding.Detail, test.message)
			require.Contains(t, finding.Fix, test.fix)
			require.NotRegexp(t, "--role=roles/|updateDdl", finding.Fix)
			require.Empty(t, keysBesideLanes(t, o.store()))
		})
	}
}

func TestInitSetsVersionRetention(t *testing.T) {
	o := operator{t: t, database: spannertest.DatabaseName(t)}
	for spelled, typed := range map[string]string{"48h": "2d", "168h": " 1W\r\n", "5400s": "90m"} {
		require.Contains(t, o.run("init", "--print", "--version-retention", typed), "(version_retention_period = '"+spelled+"')")
	}
	for _, typed := range []string{"8d", "59m", "7", "7 days", ""} {
		o.fails("from 1h to 7d", "init", "--version-retention", typed)
	}

	o.run("init", "--version-retention", "7d")
	admin, err := database.NewDatabaseAdminClient(t.Context())
	require.NoError(t, err)
	defer admin.Close()
	// The emulator leaves the option out of the information schema.
	ddl, err := admin.GetDatabaseDdl(t.Context(), &databasepb.GetDatabaseDdlRequest{Database: o.database})
	require.NoError(t, err)
	require.Contains(t, ddl.String(), "version_retention_period = '168h'")
}

func TestStatusAndExportReadObjectsAtLowPriority(t *testing.T) {
	o, _ := newCluster(t)
	proxy := testkit.StartProxy(t)
	for _, args := range [][]string{{"status"}, {"export", filepath.Join(t.TempDir(), "backup.db")}} {
		reads := 0
		for _, call := range proxy.Record(func() { o.run(append(args, "--spanner-endpoint", proxy.Host)...) }) {
			// The schema, the lanes and an export's note are a few rows.
			if call.Tag != "" && call.Tag != "schema" && call.Tag != "heads" && call.Tag != "write" {
				reads++
				options := call.Request.(interface {
					GetRequestOptions() *spannerpb.RequestOptions
				}).GetRequestOptions()
				require.Equal(t, spannerpb.RequestOptions_PRIORITY_LOW, options.GetPriority(), "%s: %s", args[0], call.Tag)
			}
		}
		require.Positive(t, reads, args[0])
	}
}
