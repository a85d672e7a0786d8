package cli

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestStrangersGetOnlyTheHealthChecks(t *testing.T) {
	backend, err := spannerstore.Open(t.Context(), spannerstore.Config{Database: spannertest.NewDatabase(t)})
	require.NoError(t, err)
	defer backend.Close()
	endpoint := backend.NewEtcdEndpoint(spannerstore.EtcdConfig{})
	// It now has a cause for not being ready.
	endpoint.Close()
	o := &serveOptions{}
	ask := func(listener metricsListener, path string) *httptest.ResponseRecorder {
		answer := httptest.NewRecorder()
		o.metricsHandler(listener, endpoint).ServeHTTP(answer, httptest.NewRequest(http.MethodGet, path, nil))
		return answer
	}
	onLoopback, beyond := metricsListener{local: true}, metricsListener{}

	require.Equal(t, http.StatusOK, ask(onLoopback, "/metrics").Code)
	require.Contains(t, ask(onLoopback, "/readyz").Body.String(), "shutting down")

	require.Equal(t, http.StatusForbidden, ask(beyond, "/metrics").Code)
	require.Contains(t, ask(beyond, "/metrics").Body.String(), "--insecure-metrics")
	require.Equal(t, "not ready\n", ask(beyond, "/readyz").Body.String())
	require.Equal(t, http.StatusOK, ask(beyond, "/livez").Code)

	o.listening.insecureMetrics = true
	require.Equal(t, http.StatusOK, ask(beyond, "/metrics").Code)
}
