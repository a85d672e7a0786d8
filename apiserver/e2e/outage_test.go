package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestServerWithoutWatchCache(t *testing.T) {
	database := spannertest.NewDatabase(t)
	pasted := " //spanner.googleapis.com/" + database + "/ "
	s := newServer(t, local.SpannerFlags(pasted, "--watch-cache=false", "--storage-media-type=application/json", "--spanner-poller=follow")...)
	proxy := s.throughProxy(t)
	start(t, s)

	t.Run("storage-media-type", func(t *testing.T) {
		require.True(t, strings.HasPrefix(storedValue(t, database, "/registry/namespaces/default"), `{"kind":"Namespace"`))
	})

	t.Run("watch-cache", func(t *testing.T) {
		require.Empty(t, s.scrape(t.Context(), t)["apiserver_watch_cache_initializations_total"])
	})

	t.Run("outage", func(t *testing.T) {
		changes := openWatch(t, s.client.CoreV1().ConfigMaps(namespace).Watch, metav1.ListOptions{})
		s.createConfigMap(t, "before")
		requireEvent(t, changes, watch.Added, "before")

		proxy.SetDown(true)
		s.awaitCheck(t, "/readyz", "[-]spanner-readiness failed")
		s.awaitCheck(t, "/livez", "[-]etcd failed")
		_, err := s.get(t.Context(), "/livez?exclude=etcd")
		require.NoError(t, err, "a probe can keep the server alive through an outage")

		proxy.SetDown(false)
		require.NoError(t, s.WaitReady(t.Context(), s.process))
		s.createConfigMap(t, "after")
		requireEvent(t, changes, watch.Added, "after")
	})

	t.Run("shutdown during an outage", func(t *testing.T) {
		proxy.SetDown(true)
		s.stop(t)
	})
}
