package e2e

import (
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
)

func TestMakeRunNeedsNoEmulator(t *testing.T) {
	output, err := exec.CommandContext(t.Context(), "make", "-C", checkout, "bin/local-cluster", "bin/spannerstore").CombinedOutput()
	require.NoError(t, err, "%s", output)
	dir, bin := t.TempDir(), filepath.Join(checkout, "bin")
	cmd := exec.CommandContext(t.Context(), filepath.Join(bin, "local-cluster"), "-apiserver", filepath.Join(bin, "kube-apiserver"), "-dir", dir)
	cmd.Env = []string{"PATH=" + t.TempDir()}
	process, err := local.StartProcess(cmd, filepath.Join(dir, "output"))
	require.NoError(t, err)
	eventually(t, func(t *assert.CollectT) { assert.Contains(t, process.Log(), "Press Ctrl-C") })
	require.Contains(t, process.Log(), "gcloud components install cloud-spanner-emulator")

	config, err := clientcmd.BuildConfigFromFlags("", filepath.Join(dir, "kubeconfig"))
	require.NoError(t, err)
	client, err := corev1client.NewForConfig(config)
	require.NoError(t, err)
	_, err = client.ConfigMaps(namespace).Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "first"}}, metav1.CreateOptions{})
	require.NoError(t, err)

	exported := regexp.MustCompile(`export (SPANNERSTORE_DATABASE=\S+) (SPANNER_EMULATOR_HOST=\S+)`).FindStringSubmatch(process.Log())
	require.NotNil(t, exported, process.Log())
	command := func(args ...string) string {
		return runIn(t, ".", "env", slices.Concat(exported[1:], []string{filepath.Join(bin, "spannerstore")}, args)...)
	}
	require.Contains(t, command("init"), "is ready")
	require.Contains(t, command("ls", "configmaps"), "first")
	require.NoError(t, process.Stop())
}
