package e2e

import (
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/spannertest"
)

// refusal starts s, which must exit by itself with status 1, and returns its error message.
func (s *server) refusal(t *testing.T) string {
	t.Helper()
	s.launch(t)
	select {
	case <-s.process.Exited():
	case <-time.After(30 * time.Second):
		t.Fatal("start-up neither failed nor ended within 30 s")
	}
	require.EqualError(t, s.process.Wait(), "exit status 1")
	require.Equal(t, 1, strings.Count(s.process.Log(), `"command failed"`))
	_, message, _ := strings.Cut(s.process.Log(), `"command failed"`)
	return message
}

func TestBadInputStopsStartUp(t *testing.T) {
	database, missing, empty := spannertest.NewDatabase(t), spannertest.DatabaseName(t), spannertest.DatabaseName(t)
	name, err := spannerdb.ParseName(empty)
	require.NoError(t, err)
	require.NoError(t, spannerdb.CreateDatabase(t.Context(), name))
	egress := writeFile(t, `
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
- {name: etcd, connection: {proxyProtocol: Direct}}
`)

	for name, test := range map[string]struct {
		flags      []string
		cause, fix string
	}{
		"no storage":         {nil, "--etcd-servers", "must be specified"},
		"no backend":         {[]string{"--spanner-database=" + database}, "--spanner-database", "needs --storage-backend=spanner"},
		"malformed name":     {local.SpannerFlags("my-database"), "malformed Spanner database name", "projects/PROJECT/instances/INSTANCE/databases/DATABASE"},
		"missing database":   {local.SpannerFlags(missing), "does not exist", "--spanner-create-schema"},
		"missing schema":     {local.SpannerFlags(empty), "schema", "spannerstore init"},
		"etcd's flags":       {local.SpannerFlags(database, "--etcd-servers=http://127.0.0.1:1", "--etcd-cafile=ca"), "--etcd-servers cannot be used", "--etcd-cafile has no effect on Spanner: remove it"},
		"a tunnel to etcd":   {local.SpannerFlags(database, "--egress-selector-config-file="+egress), "--egress-selector-config-file", "remove that selection"},
		"unknown media type": {local.SpannerFlags(database, "--storage-media-type=text/plain"), "--storage-media-type", "application/json"},
		"mistyped override":  {local.SpannerFlags(database, "--spanner-database-overrides=/event#"+database), "/event matches no resource", "kubectl api-resources"},
	} {
		t.Run(name, func(t *testing.T) {
			message := newServer(t, test.flags...).refusal(t)
			require.Contains(t, message, test.cause)
			require.Contains(t, message, test.fix)
		})
	}
}

// The emulator has no IAM, so a server that denies every call stands in for it.
func TestDeniedPermissionStopsStartUp(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	denier := grpc.NewServer(grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error {
		return status.Error(codes.PermissionDenied, "Caller is missing IAM permission spanner.sessions.create")
	}))
	go func() { _ = denier.Serve(listener) }()
	defer denier.Stop()

	s := newServer(t, local.SpannerFlags("projects/p/instances/test/databases/denied")...)
	s.EmulatorHost = listener.Addr().String()
	message := s.refusal(t)
	require.Contains(t, message, "spanner.sessions.create")
	require.Contains(t, message, "roles/spannerstoreServer")
}

func TestStockServerOnEtcd(t *testing.T) {
	etcd := startEtcd(t, t.TempDir(), nil)
	s := startServer(t, etcd.flags()...)
	s.createConfigMap(t, "on-etcd")
	require.Equal(t, []string{"/registry/configmaps/default/on-etcd"}, etcd.keys(t, "/registry/configmaps/default/"))

	checks, err := s.get(t.Context(), "/readyz?verbose")
	require.NoError(t, err)
	require.NotContains(t, checks, "spanner")
	s.stop(t)
}
