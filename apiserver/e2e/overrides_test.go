package e2e

import (
	"crypto/x509"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestOverrides(t *testing.T) {
	ctx := t.Context()
	tls, err := transport.SelfCert(zap.NewNop(), t.TempDir(), []string{"127.0.0.1:0"}, 1, x509.ExtKeyUsageClientAuth)
	require.NoError(t, err)
	tls.TrustedCAFile = tls.CertFile
	etcd := startEtcd(t, t.TempDir(), &tls)
	main, events := spannertest.NewDatabase(t), spannertest.NewDatabase(t)

	s := newServer(t, local.SpannerFlags(main,
		"--spanner-database-overrides=/events#"+events,
		"--etcd-servers-overrides=/secrets#"+etcd.url+",/services#"+etcd.url+",example.com/widgets#"+etcd.url,
		"--etcd-cafile="+tls.TrustedCAFile, "--etcd-certfile="+tls.CertFile, "--etcd-keyfile="+tls.KeyFile,
		"--etcd-db-metric-poll-interval=1s",
		encryptSecretsFlag(t),
	)...)
	proxy := s.throughProxy(t)
	start(t, s)
	defineWidgets(t, s)

	t.Run("each resource is in one place", func(t *testing.T) {
		secrets := openWatch(t, s.client.CoreV1().Secrets(namespace).Watch, metav1.ListOptions{})
		otherGroup := openWatch(t, s.client.EventsV1().Events(namespace).Watch, metav1.ListOptions{FieldSelector: "metadata.name=x"})
		s.createConfigMap(t, "x")
		s.createSecret(t, "x", "hunter2")
		s.createEvent(t, "x")
		_, err := s.createNodePort(ctx, "x", 0)
		require.NoError(t, err)
		_, err = s.widgets().Create(ctx, newWidget("x"), metav1.CreateOptions{})
		require.NoError(t, err)
		requireEvent(t, secrets, watch.Added, "x")
		requireEvent(t, otherGroup, watch.Added, "x")

		for key, want := range map[string]string{
			"/registry/configmaps/default/x":          "main",
			"/registry/events/default/x":              "events",
			"/registry/secrets/default/x":             "etcd",
			"/registry/services/specs/default/x":      "etcd",
			"/registry/ranges/servicenodeports":       "etcd",
			"/registry/example.com/widgets/default/x": "etcd",
		} {
			copies := map[string]int{"main": len(storedRows(t, main, key)), "events": len(storedRows(t, events, key)), "etcd": len(etcd.keys(t, key))}
			for place, count := range copies {
				assert.Equal(t, place == want, count > 0, "%s in %s", key, place)
			}
		}
		secret, err := etcd.client.Get(ctx, "/registry/secrets/default/x")
		require.NoError(t, err)
		require.True(t, strings.HasPrefix(string(secret.Kvs[0].Value), ciphertextPrefix))
	})

	t.Run("each place has a size", func(t *testing.T) {
		eventually(t, func(t *assert.CollectT) {
			sizes := s.scrape(ctx, t)["apiserver_storage_size_bytes"]
			assert.Len(t, sizes, 3)
			for _, size := range sizes {
				assert.Positive(t, float64(size.Value), size.Metric)
			}
		})
	})

	t.Run("each place is health-checked", func(t *testing.T) {
		s.awaitCheck(t, "/readyz", "[+]etcd-override-readiness-0 ok")
		s.awaitCheck(t, "/readyz", "[+]spanner-override-readiness-0 ok")

		refuse(proxy, func(call faultproxy.Call) bool {
			request, ok := call.Request.(interface{ GetSession() string })
			return ok && strings.HasPrefix(request.GetSession(), events)
		})
		s.awaitCheck(t, "/readyz", "[-]spanner-override-readiness-0 failed")
		s.awaitCheck(t, "/livez", "[-]spanner-override-0 failed")
		s.createConfigMap(t, "without-events")
		proxy.Inject(nil)

		etcd.stop()
		s.awaitCheck(t, "/readyz", "[-]etcd-override-readiness-0 failed")
		s.awaitCheck(t, "/livez", "[-]etcd-override-0 failed")
		s.createConfigMap(t, "without-etcd")
	})
}
