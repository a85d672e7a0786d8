package replica

import (
	"net/http"
	"net/http/httptest"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestMain(m *testing.M) { os.Exit(spannertest.Run(m)) }

func TestStrangersGetOnlyTheHealthChecks(t *testing.T) {
	backend, err := spannerstore.Open(t.Context(), spannerstore.Config{Database: spannertest.NewDatabase(t)})
	require.NoError(t, err)
	defer backend.Close()
	endpoint := backend.NewEtcdEndpoint(spannerstore.EtcdConfig{})
	// It now has a cause for not being ready.
	endpoint.Close()
	o := &Config{}
	ask := func(at address, path string) *httptest.ResponseRecorder {
		answer := httptest.NewRecorder()
		o.metricsHandler(at, endpoint).ServeHTTP(answer, httptest.NewRequest(http.MethodGet, path, nil))
		return answer
	}
	onLoopback, beyond := address{local: true}, address{}

	require.Equal(t, http.StatusOK, ask(onLoopback, "/metrics").Code)
	require.Contains(t, ask(onLoopback, "/readyz").Body.String(), "shutting down")

	require.Equal(t, http.StatusForbidden, ask(beyond, "/metrics").Code)
	require.Contains(t, ask(beyond, "/metrics").Body.String(), "--insecure-metrics")
	require.Equal(t, "not ready\n", ask(beyond, "/readyz").Body.String())
	require.Equal(t, http.StatusOK, ask(beyond, "/livez").Code)

	o.InsecureMetrics = true
	require.Equal(t, http.StatusOK, ask(beyond, "/metrics").Code)
}
