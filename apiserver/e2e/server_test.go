package e2e

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
)

// patience bounds every wait. It is far above what any takes on an idle machine.
const patience = 2 * time.Minute

// server is a kube-apiserver process and its clients. The clients stay valid
// across a restart, with the same flags or with others.
type server struct {
	local.APIServer

	process *local.Process
	client  *kubernetes.Clientset
	dynamic *dynamic.DynamicClient
}

// newServer prepares a server. flags choose its storage: local.SpannerFlags or
// (*etcd).flags. It is killed, if still running, when the test ends.
func newServer(t *testing.T, flags ...string) *server {
	t.Helper()
	port, err := local.FreePort(t.Context())
	require.NoError(t, err)
	s := &server{APIServer: local.APIServer{
		Binary:       filepath.Join(checkout, "bin", "kube-apiserver"),
		Credentials:  credentials,
		Port:         port,
		LogPath:      filepath.Join(t.TempDir(), "kube-apiserver.log"),
		EmulatorHost: os.Getenv("SPANNER_EMULATOR_HOST"),
		Flags:        flags,
	}}
	s.client = kubernetes.NewForConfigOrDie(s.RESTConfig())
	s.dynamic = dynamic.NewForConfigOrDie(s.RESTConfig())
	t.Cleanup(func() {
		if s.process == nil {
			return
		}
		s.process.Kill()
		if t.Failed() {
			t.Logf("the end of the log of the server on port %d:\n%s", s.Port, s.process.LogTail(30))
		}
	})
	return s
}

// startServer returns a new server that is ready.
func startServer(t *testing.T, flags ...string) *server {
	t.Helper()
	s := newServer(t, flags...)
	start(t, s)
	return s
}

// start starts the servers at the same time, and waits until all are ready.
func start(t *testing.T, servers ...*server) {
	t.Helper()
	for _, s := range servers {
		s.launch(t)
	}
	for _, s := range servers {
		require.NoError(t, s.WaitReady(t.Context(), s.process))
	}
}

func (s *server) launch(t *testing.T) {
	t.Helper()
	var err error
	s.process, err = s.Start()
	require.NoError(t, err)
}

// stop sends SIGTERM and requires exit status 0.
func (s *server) stop(t *testing.T) {
	t.Helper()
	require.NoError(t, s.process.Stop())
}

// get returns the body at path, also if the status is an error.
func (s *server) get(ctx context.Context, path string) (string, error) {
	body, err := s.client.RESTClient().Get().RequestURI(path).MaxRetries(0).DoRaw(ctx)
	return string(body), err
}

// eventually waits until check makes no failed assertion.
func eventually(t *testing.T, check func(t *assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, check, patience, 100*time.Millisecond)
}

// writeFile returns the path of a new file with the given content.
func writeFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// awaitCheck waits until the health endpoint at path reports line.
func (s *server) awaitCheck(t *testing.T, path, line string) {
	t.Helper()
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		body, _ := s.get(ctx, path+"?verbose") // A failing check comes with status 500.
		assert.Contains(t, body, line)
	})
}
