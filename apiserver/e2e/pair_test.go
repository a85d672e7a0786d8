package e2e

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	coreinformers "k8s.io/client-go/informers/core/v1"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

const (
	pairPrefix = "/cluster-one"
	// The reconciler refuses loopback. These are reserved for documentation, and
	// only ever written into objects.
	addressA, addressB = "192.0.2.1", "192.0.2.2"
)

// pair is two servers on one database. Its tests share it, since starting a
// server costs more than most of them do.
type pair struct {
	a, b     *server
	database string
}

func TestTwoServersOnOneDatabase(t *testing.T) {
	onEachSpanner(t, func(t *testing.T) (string, []string) {
		// Both at once, on a database that does not exist.
		return spannertest.DatabaseName(t), []string{"--spanner-create-schema"}
	}, testTwoServers)
}

func testTwoServers(t *testing.T, database string, storageFlags ...string) {
	p := pair{database: database}
	flags := local.SpannerFlags(p.database,
		"--etcd-prefix="+pairPrefix,
		"--etcd-compaction-interval=5s",
		"--etcd-count-metric-poll-period=2s",
		"--etcd-db-metric-poll-interval=2s",
		"--event-ttl=3s",
		"--watch-cache-sizes=podtemplates#0",
		"--endpoint-reconciler-type=lease",
		encryptSecretsFlag(t),
	)
	p.a = newServer(t, slices.Concat(flags, storageFlags, []string{"--advertise-address=" + addressA})...)
	p.b = newServer(t, slices.Concat(flags, storageFlags, []string{"--advertise-address=" + addressB})...)
	start(t, p.a, p.b)
	defineWidgets(t, p.a, p.b)

	t.Run("version", p.testVersion)
	t.Run("health", p.testHealth)
	t.Run("informer", p.testInformer)
	t.Run("WatchList", p.testWatchList)
	t.Run("consistent list from the cache", p.testConsistentList)
	t.Run("custom resources", p.testCustomResources)
	t.Run("aggregation", p.testAggregation)
	t.Run("Services and NodePorts", p.testNodePorts)
	t.Run("endpoint and peer leases", p.testLeases)
	t.Run("size limits", p.testSizeLimits)
	t.Run("encryption-provider-config", p.testEncryption)
	t.Run("event-ttl", p.testEventTTL)
	t.Run("watch-cache-sizes", p.testWatchCacheSizes)
	t.Run("etcd-compaction-interval", p.testCompaction)
	t.Run("etcd-prefix", p.testPrefix)
	t.Run("upstream's storage metrics", p.testUpstreamStorageMetrics)
	t.Run("alerts use exported metrics", p.testAlertsUseExportedMetrics)
	t.Run("shutdown and restart", p.testRestart)
}

func (p pair) testVersion(t *testing.T) {
	version, err := p.a.client.Discovery().ServerVersion()
	require.NoError(t, err)
	require.Equal(t, kubeVersion+" 1 "+kubeMinor, version.GitVersion+" "+version.Major+" "+version.Minor)
}

func (p pair) testHealth(t *testing.T) {
	p.a.awaitCheck(t, "/livez", "[+]etcd ok")
	p.a.awaitCheck(t, "/readyz", "[+]spanner-readiness ok")
	status, err := p.a.get(t.Context(), "/api/v1/componentstatuses/etcd-0")
	require.NoError(t, err)
	require.Contains(t, status, `"type":"Healthy","status":"True"`)
}

func (p pair) testEncryption(t *testing.T) {
	const password = "correct horse battery staple"
	p.a.createSecret(t, "encrypted", password)
	secret, err := p.b.client.CoreV1().Secrets(namespace).Get(t.Context(), "encrypted", metav1.GetOptions{})
	require.NoError(t, err)
	require.Equal(t, password, string(secret.Data["password"]))

	stored := storedValue(t, p.database, pairPrefix+"/secrets/default/encrypted")
	require.True(t, strings.HasPrefix(stored, ciphertextPrefix))
	require.NotContains(t, stored, password)
}

func (p pair) testEventTTL(t *testing.T) {
	events := p.b.client.EventsV1().Events(namespace)
	changes := openWatch(t, events.Watch, metav1.ListOptions{FieldSelector: "metadata.name=short-lived"})
	before := time.Now()
	p.a.createEvent(t, "short-lived")
	requireEvent(t, changes, watch.Added, "short-lived")
	requireEvent(t, changes, watch.Deleted, "short-lived")
	require.Greater(t, time.Since(before), 3*time.Second)

	_, err := events.Get(t.Context(), "short-lived", metav1.GetOptions{})
	require.True(t, apierrors.IsNotFound(err), "got %v", err)
}

func (p pair) testWatchCacheSizes(t *testing.T) {
	metrics := p.a.scrape(t.Context(), t)
	assert.True(t, metrics.hasWatchCache("configmaps"))
	assert.True(t, metrics.hasWatchCache("widgets"))
	assert.False(t, metrics.hasWatchCache("podtemplates"))
	assert.False(t, metrics.hasWatchCache("events"), "upstream's default")
}

func (p pair) testCompaction(t *testing.T) {
	ctx := t.Context()
	p.a.createConfigMap(t, "page-one")
	p.a.createConfigMap(t, "page-two")
	first, err := p.a.client.CoreV1().ConfigMaps(namespace).List(ctx, metav1.ListOptions{Limit: 1})
	require.NoError(t, err)

	configMaps := p.b.client.CoreV1().ConfigMaps(namespace)
	var expired *apierrors.StatusError
	eventually(t, func(t *assert.CollectT) {
		_, err := configMaps.List(ctx, metav1.ListOptions{Continue: first.Continue})
		require.True(t, apierrors.IsResourceExpired(err), "got %v", err)
		require.ErrorAs(t, err, &expired)
	})
	require.NotEmpty(t, expired.ErrStatus.Continue)
	rest, err := configMaps.List(ctx, metav1.ListOptions{Continue: expired.ErrStatus.Continue})
	require.NoError(t, err)
	require.Greater(t, rest.Items[0].Name, first.Items[0].Name)
}

func (p pair) testPrefix(t *testing.T) {
	for key := range storedRows(t, p.database, "") {
		require.True(t, strings.HasPrefix(key, pairPrefix+"/"), key)
	}
	require.True(t, strings.HasPrefix(storedValue(t, p.database, pairPrefix+"/namespaces/default"), "k8s\x00"), "protobuf is the default")
}

func (p pair) testRestart(t *testing.T) {
	ctx := t.Context()
	informer := coreinformers.NewConfigMapInformer(p.b.client, namespace, 0, nil)
	runInformer(t, informer)
	p.b.createSecret(t, "restarted", "still readable")
	service, err := p.b.createNodePort(ctx, "restarted", 0)
	require.NoError(t, err)
	before := p.b.createConfigMap(t, "before-restart")

	p.b.stop(t)
	require.Equal(t, []string{pairPrefix + "/masterleases/" + addressA}, slices.Collect(maps.Keys(storedRows(t, p.database, pairPrefix+"/masterleases/"))))
	p.awaitEndpoints(t, addressA)
	missed := p.a.createConfigMap(t, "during-restart")
	p.a.stop(t)

	start(t, p.b)
	after, err := p.b.client.CoreV1().ConfigMaps(namespace).Get(ctx, before.Name, metav1.GetOptions{})
	require.NoError(t, err)
	require.Equal(t, before, after)
	secret, err := p.b.client.CoreV1().Secrets(namespace).Get(ctx, "restarted", metav1.GetOptions{})
	require.NoError(t, err)
	require.Equal(t, "still readable", string(secret.Data["password"]))
	_, err = p.b.createNodePort(ctx, "same-port", service.Spec.Ports[0].NodePort)
	require.ErrorContains(t, err, "already allocated")
	awaitObject(t, informer, missed)
	p.b.stop(t)
}
