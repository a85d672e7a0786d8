package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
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

		proxy.Outage()
		s.awaitCheck(t, "/readyz", "[-]spanner-readiness failed")
		s.awaitCheck(t, "/livez", "[-]etcd failed")
		_, err := s.get(t.Context(), "/livez?exclude=etcd")
		require.NoError(t, err, "a probe can keep the server alive through an outage")

		proxy.Inject(nil)
		require.NoError(t, s.WaitReady(t.Context(), s.process))
		s.createConfigMap(t, "after")
		requireEvent(t, changes, watch.Added, "after")
	})

	t.Run("stalled watches", func(t *testing.T) {
		changes := openWatch(t, s.client.CoreV1().ConfigMaps(namespace).Watch, metav1.ListOptions{FieldSelector: "metadata.name=held-back"})
		refuse(proxy, func(call faultproxy.Call) bool { return call.Tag == "changes" || call.Tag == table.DirectReadTag })
		proxy.Cut()
		// A backend commits when it opens. The server can tell that it has missed
		// a commit, and now has no way to get it.
		other, err := spannerstore.Open(t.Context(), spannerstore.Config{Database: database})
		require.NoError(t, err)
		other.Close()
		s.createConfigMap(t, "held-back")
		s.awaitCheck(t, "/readyz", "[-]spanner-readiness failed")
		s.awaitCheck(t, "/livez", "livez check passed")

		proxy.Inject(nil)
		requireEvent(t, changes, watch.Added, "held-back")
		require.NoError(t, s.WaitReady(t.Context(), s.process))
	})
	s.stop(t)
}
