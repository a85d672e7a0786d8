//go:build kubernetes1.38

package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

const kubeVersion, kubeMinor = "v1.38.0-rc.0", "38"

var emulatedMinors = []string{"35", "36", "37"}

// `make test-kubernetes` builds this binary.
var previousMinor = filepath.Join(checkout, "bin", "kube-apiserver-1.37")

func TestRollingUpgradeUnderLoad(t *testing.T) {
	// A watch cache that has just started has no history, on any storage.
	flags := local.SpannerFlags(spannertest.NewDatabase(t), "--watch-cache-sizes=configmaps#0")
	servers := []*server{newServer(t, flags...), newServer(t, flags...)}
	upgraded := servers[0].Binary
	for _, s := range servers {
		s.Binary = previousMinor
	}
	start(t, servers...)
	defineWidgets(t, servers...)
	load := startLoad(t, servers)
	load.awaitProgress(t, servers...)

	last := metav1.Object(servers[0].createConfigMap(t, "first"))
	for i, moving := range servers {
		staying := servers[1-i]
		moving.stop(t)
		missed := staying.createConfigMap(t, fmt.Sprint("during-upgrade-", i))
		moving.Binary = upgraded
		start(t, moving)
		version, err := moving.client.ServerVersion()
		require.NoError(t, err)
		require.Equal(t, kubeVersion, version.GitVersion)

		changes := openWatch(t, moving.client.CoreV1().ConfigMaps(namespace).Watch, metav1.ListOptions{ResourceVersion: last.GetResourceVersion()})
		require.Equal(t, missed.ResourceVersion, requireEvent(t, changes, watch.Added, missed.Name).GetResourceVersion())
		last = requireEvent(t, changes, watch.Added, staying.createConfigMap(t, fmt.Sprint("after-upgrade-", i)).Name)
		changes.Stop()
		load.awaitProgress(t, servers...)
	}
	load.stop()
	load.verify(t)
	t.Log(load)
}

func TestCompressedValuesOutliveTheirConfiguration(t *testing.T) {
	database, text := spannertest.NewDatabase(t), strings.Repeat("compressible ", 10_000)
	compressing := startServer(t, local.SpannerFlags(database, "--min-compatibility-version=1.38", "--storage-compression-config="+writeFile(t, `
apiVersion: apiserver.config.k8s.io/v1alpha1
kind: StorageCompressionConfiguration
compressionResources:
- resources: [configmaps]
  algorithm: Deflate
`))...)
	large := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "large"}, Data: map[string]string{"text": text}}
	_, err := compressing.client.CoreV1().ConfigMaps(namespace).Create(t.Context(), large, metav1.CreateOptions{})
	require.NoError(t, err)
	require.Less(t, len(storedValue(t, database, "/registry/configmaps/default/large")), len(text)/10)
	compressing.process.Kill()

	older := newServer(t, local.SpannerFlags(database)...)
	older.Binary = previousMinor
	start(t, older)
	read, err := older.client.CoreV1().ConfigMaps(namespace).Get(t.Context(), "large", metav1.GetOptions{})
	require.NoError(t, err)
	require.Equal(t, large.Data, read.Data)
}
