package spannerdb_test

import (
	"fmt"
	"os"
	"testing"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestMain(m *testing.M) { os.Exit(spannertest.Run(m)) }

// databaseWith returns a new database that has had only these statements.
func databaseWith(t *testing.T, statements ...string) spannerdb.Name {
	name, err := spannerdb.ParseName(spannertest.DatabaseName(t))
	require.NoError(t, err)
	require.NoError(t, spannerdb.CreateDatabase(t.Context(), name))
	if len(statements) == 0 {
		return name
	}
	admin, err := database.NewDatabaseAdminClient(t.Context())
	require.NoError(t, err)
	defer admin.Close()
	operation, err := admin.UpdateDatabaseDdl(t.Context(), &databasepb.UpdateDatabaseDdlRequest{Database: name.String(), Statements: statements})
	require.NoError(t, err)
	require.NoError(t, operation.Wait(t.Context()))
	return name
}

func connect(t *testing.T, name spannerdb.Name) error {
	client, err := spannerdb.Connect(t.Context(), name)
	if err == nil {
		client.Close()
	}
	return err
}

func TestThreeServersFinishASchemaInterruptedAnywhere(t *testing.T) {
	statements := schema.Statements()
	for applied := range statements {
		t.Run(fmt.Sprint("after ", applied), func(t *testing.T) {
			name := databaseWith(t, statements[:applied]...)
			refusal := connect(t, name)
			require.ErrorIs(t, refusal, schema.ErrUnusable)
			require.ErrorContains(t, refusal, "`spannerstore init --database "+name.String()+"`")

			var servers errgroup.Group
			for range 3 {
				servers.Go(func() error { return spannerdb.EnsureSchema(t.Context(), name) })
			}
			require.NoError(t, servers.Wait())
			require.NoError(t, connect(t, name))
		})
	}
}

func TestSchemasThatCannotBeServedAreRefused(t *testing.T) {
	for statement, message := range map[string]string{
		"CREATE TABLE spannerstore_schema_v999 (unused BOOL) PRIMARY KEY (unused)":                 "run a newer build",
		"ALTER CHANGE STREAM spannerstore_changes SET OPTIONS (value_capture_type = 'NEW_VALUES')": "DROP CHANGE STREAM",
		"ALTER CHANGE STREAM spannerstore_changes SET FOR spannerstore_objects (value)":            "does not watch all",
	} {
		name := databaseWith(t, append(schema.Statements(), statement)...)
		require.ErrorContains(t, connect(t, name), message)
		require.ErrorContains(t, spannerdb.EnsureSchema(t.Context(), name), message)
	}
}

func TestCompleteSchemaNeedsNoDDLRights(t *testing.T) {
	complete, empty := databaseWith(t, schema.Statements()...), databaseWith(t)
	proxy, err := faultproxy.Start(os.Getenv("SPANNER_EMULATOR_HOST"))
	require.NoError(t, err)
	defer proxy.Close()
	proxy.Inject(func(call faultproxy.Call) faultproxy.Fault {
		if call.Method == "UpdateDatabaseDdl" || call.Method == "GetDatabaseDdl" {
			return faultproxy.Fault{Refuse: status.Error(codes.PermissionDenied, "no DDL rights")}
		}
		return faultproxy.Fault{}
	})

	require.NoError(t, spannerdb.EnsureSchema(t.Context(), complete, proxy.ClientOptions()...))
	err = spannerdb.EnsureSchema(t.Context(), empty, proxy.ClientOptions()...)
	require.ErrorContains(t, err, "permission denied")
	require.ErrorContains(t, err, "roles/spanner.databaseUser")
}
