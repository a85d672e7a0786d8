package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

// Each version turns other storage features on, and finds the objects of the one before.
func TestEmulatedVersions(t *testing.T) {
	database := spannertest.NewDatabase(t)
	for earlier, minor := range emulatedMinors {
		s := startServer(t, local.SpannerFlags(database, "--emulated-version=1."+minor)...)
		version, err := s.client.ServerVersion()
		require.NoError(t, err)
		require.Equal(t, minor, version.EmulationMinor)

		configMaps := s.client.CoreV1().ConfigMaps(namespace)
		list, err := configMaps.List(t.Context(), metav1.ListOptions{})
		require.NoError(t, err)
		require.Len(t, list.Items, earlier)
		changes := openWatch(t, configMaps.Watch, metav1.ListOptions{ResourceVersion: list.ResourceVersion})
		s.createConfigMap(t, "made-by-"+minor)
		requireEvent(t, changes, watch.Added, "made-by-"+minor)
		s.process.Kill()
	}
}
