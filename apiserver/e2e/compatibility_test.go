//go:build compatibility

package e2e

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
	"github.com/spannerstore/spannerstore/spannertest"
)

// These tests are `make compatibility`, which installs the stock binaries.
var stockVersions = flag.String("stock-versions", "", "the versions of Kubernetes in bin/stock, with spaces between")

// replicas are two on a new database, which require client certificates.
type replicas struct {
	a, b     *replica
	database string
	// client is a certificate with the name of pairPrefix.
	client    certs.Files
	authority *certs.Authority
}

func startReplicas(t *testing.T, flags ...string) replicas {
	testkit.UseOwnEmulator(t)
	authority, dir := certs.NewAuthority(), t.TempDir()
	own, err := authority.Write(dir, "server")
	require.NoError(t, err)
	r := replicas{a: &replica{}, b: &replica{}, database: spannertest.NewDatabase(t), authority: authority}
	r.client, err = authority.Write(dir, strings.TrimPrefix(pairPrefix, "/"))
	require.NoError(t, err)
	for _, one := range []*replica{r.a, r.b} {
		one.Endpoint = local.Endpoint{
			Binary: filepath.Join(checkout, "bin", "spannerstore"), Database: r.database, LogPath: filepath.Join(t.TempDir(), "serve.log"),
			EmulatorHost: os.Getenv("SPANNER_EMULATOR_HOST"), Secure: true, Flags: append(own.ServerFlags(), flags...),
		}
		one.start(t)
		t.Cleanup(func() { one.process.Kill() })
	}
	return r
}

// flags put a stock apiserver on some of the replicas.
func (r replicas) flags(on ...*replica) []string {
	var urls []string
	for _, one := range on {
		urls = append(urls, one.URL())
	}
	return []string{"--etcd-servers=" + strings.Join(urls, ","), "--etcd-cafile=" + r.client.CA, "--etcd-certfile=" + r.client.Cert, "--etcd-keyfile=" + r.client.Key}
}

// TestCompatibilityOfAPIServers runs the tests of two servers on one database, as a tenant, each on its own replica.
func TestCompatibilityOfAPIServers(t *testing.T) {
	for _, version := range append(strings.Fields(*stockVersions), "own") {
		t.Run(version, func(t *testing.T) {
			r := startReplicas(t, "--tenants")
			flags := []string{
				"--etcd-prefix=" + pairPrefix, "--etcd-compaction-interval=5s", "--event-ttl=3s", "--watch-cache-sizes=podtemplates#0",
				"--endpoint-reconciler-type=lease", "--feature-gates=WatchList=true", encryptSecretsFlag(t),
			}
			p := pair{
				database: r.database,
				a:        newServer(t, slices.Concat(flags, r.flags(r.a), []string{"--advertise-address=" + addressA})...),
				b:        newServer(t, slices.Concat(flags, r.flags(r.b), []string{"--advertise-address=" + addressB})...),
			}
			if version != "own" {
				p.a.Binary, p.b.Binary = stockBinary(version, "kube-apiserver"), stockBinary(version, "kube-apiserver")
			}
			// Of two apiservers of 1.33 that both find no allocator of Service IPs, the second to create it exits.
			start(t, p.a)
			start(t, p.b)
			defineWidgets(t, p.a, p.b)

			t.Run("health", func(t *testing.T) { p.a.awaitCheck(t, "/readyz", "[+]etcd-readiness ok") })
			t.Run("informer", p.testInformer)
			t.Run("WatchList", p.testWatchList)
			t.Run("consistent list from the cache", p.testConsistentList)
			t.Run("custom resources", p.testCustomResources)
			t.Run("aggregation", p.testAggregation)
			t.Run("Services and NodePorts", p.testNodePorts)
			t.Run("endpoint leases", func(t *testing.T) { p.awaitEndpoints(t, addressA, addressB) })
			t.Run("encryption-provider-config", p.testEncryption)
			t.Run("event-ttl", p.testEventTTL)
			t.Run("etcd-compaction-interval", p.testCompaction)
			t.Run("shutdown and restart", p.testRestart)
		})
	}
}

// TestCompatibilityWithTheLibrary moves a cluster under load from the endpoint to
// the library and back, one apiserver at a time.
func TestCompatibilityWithTheLibrary(t *testing.T) {
	r := startReplicas(t)
	// A watch cache that has just started has no history, on any storage.
	uncached := "--watch-cache-sizes=configmaps#0"
	onEndpoint, onLibrary := append(r.flags(r.a, r.b), uncached), local.SpannerFlags(r.database, uncached)
	a, b := newServer(t, onEndpoint...), newServer(t, onEndpoint...)
	start(t, a, b)
	defineWidgets(t, a, b)
	load := startLoad(t, []*server{a, b})

	load.awaitProgress(t, a, b)
	r.a.process.Kill()
	load.awaitProgress(t, a, b)
	r.a.start(t)

	last := metav1.Object(a.createConfigMap(t, "first"))
	for i, move := range []struct {
		moving, staying *server
		to              []string
	}{{a, b, onLibrary}, {b, a, onLibrary}, {a, b, onEndpoint}, {b, a, onEndpoint}} {
		move.moving.stop(t)
		missed := move.staying.createConfigMap(t, fmt.Sprint("during-move-", i))
		move.moving.Flags = move.to
		start(t, move.moving)
		configMaps := move.moving.client.CoreV1().ConfigMaps(namespace)
		changes := openWatch(t, configMaps.Watch, metav1.ListOptions{ResourceVersion: last.GetResourceVersion()})
		require.Equal(t, missed.ResourceVersion, requireEvent(t, changes, watch.Added, missed.Name).GetResourceVersion())
		last = requireEvent(t, changes, watch.Added, move.staying.createConfigMap(t, fmt.Sprint("after-move-", i)).Name)
		changes.Stop()
		load.awaitProgress(t, a, b)
	}
	load.stop()
	load.verify(t)
	t.Log(load)
}
