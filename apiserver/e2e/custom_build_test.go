package e2e

import (
	"net"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestCustomBuildSetsHooksAndClientOptions(t *testing.T) {
	s := newServer(t, local.SpannerFlags(spannertest.NewDatabase(t))...)
	s.Binary = filepath.Join(t.TempDir(), "custom-apiserver")
	t.Setenv("CGO_ENABLED", "0")
	runIn(t, ".", "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", s.Binary, "./testdata/custom-apiserver")

	// Only the client option leads to the emulator.
	silent, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer silent.Close()
	t.Setenv("CUSTOM_ENDPOINT", s.EmulatorHost)
	s.EmulatorHost = silent.Addr().String()
	start(t, s)

	s.createConfigMap(t, "hooked")
	list, err := s.client.CoreV1().ConfigMaps(namespace).List(t.Context(), metav1.ListOptions{})
	require.NoError(t, err)
	require.Len(t, list.Items, 1)
	require.Equal(t, "/registry/configmaps/default/hooked", list.Items[0].Annotations["example.com/key"])
}
