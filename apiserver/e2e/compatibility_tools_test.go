//go:build compatibility

package e2e

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
)

func readDeployFile(t *testing.T, path ...string) string {
	text, err := os.ReadFile(filepath.Join(checkout, "deploy", filepath.Join(path...)))
	require.NoError(t, err)
	return string(text)
}

// TestCompatibilityOfKubeadm looks only at the checks of etcd, as this machine is no node.
func TestCompatibilityOfKubeadm(t *testing.T) {
	r := startReplicas(t, "--tenants")
	config := strings.NewReplacer(
		"https://spannerstore-1.example.com:2379", r.a.URL(), "https://spannerstore-2.example.com:2379", r.b.URL(),
		"/etc/spannerstore/client/ca.crt", r.client.CA,
		"/etc/spannerstore/client/apiserver.crt", r.client.Cert, "/etc/spannerstore/client/apiserver.key", r.client.Key,
		// The runtime's socket is one that nothing listens on, and no image is pulled.
		"kind: InitConfiguration\n", `kind: InitConfiguration
nodeRegistration: {name: test, imagePullPolicy: Never, criSocket: "unix://`+t.TempDir()+`/none"}
`,
	).Replace(readDeployFile(t, "kubeadm", "external-etcd.yaml"))
	preflight := func(version string) string {
		path := writeFile(t, config+"kubernetesVersion: v"+version+"\n")
		output, err := exec.CommandContext(t.Context(), stockBinary(version, "kubeadm"),
			"init", "phase", "preflight", "--config="+path, "--ignore-preflight-errors=all", "--v=1").CombinedOutput()
		require.Contains(t, string(output), "validating the external etcd version", err)
		return string(output)
	}
	complaint := regexp.MustCompile(`(WARNING|ERROR) ExternalEtcd`)
	versions := strings.Fields(*stockVersions)
	for _, version := range versions {
		require.NotRegexp(t, complaint, preflight(version), version)
	}
	r.b.process.Kill()
	require.Regexp(t, complaint, preflight(versions[0]), "the check passes without a replica")
}

func TestCompatibilityOfEtcdctl(t *testing.T) {
	t.Run("3.4", func(t *testing.T) { testEtcdctl(t, filepath.Join(checkout, "bin", "stock", "etcd", "bin", "etcdctl")) })
	t.Run("3.7", func(t *testing.T) { testEtcdctl(t, filepath.Join(checkout, "bin", "etcdctl")) })
}

func testEtcdctl(t *testing.T, binary string) {
	r := startReplicas(t)
	command := func(on *replica, arguments string) *exec.Cmd {
		return exec.CommandContext(t.Context(), binary, append([]string{
			"--endpoints=" + on.URL(), "--cacert=" + r.client.CA, "--cert=" + r.client.Cert, "--key=" + r.client.Key, "--command-timeout=" + patience.String(),
		}, strings.Fields(arguments)...)...)
	}
	watching := command(r.b, "watch /dir/ --prefix --rev=1")
	events, err := watching.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, watching.Start())
	t.Cleanup(func() { _ = watching.Wait() }) // The test's context has killed it.

	snapshot := filepath.Join(t.TempDir(), "snapshot.db")
	for _, step := range [][2]string{
		{"endpoint status", `, 3\.7\.0, `},
		{"put foo bar", `^OK\n$`},
		{"put /dir/a 1", `^OK\n$`},
		{"put /dir/b 2", `^OK\n$`},
		{"get foo", `^foo\nbar\n$`},
		{"get /dir/ --prefix", `^/dir/a\n1\n/dir/b\n2\n$`},
		{"snapshot save " + snapshot, `Snapshot saved`},
		{"del /dir/ --prefix", `^2\n$`},
		{"del foo", `^1\n$`},
		{"get / --from-key", `^$`},
		{"endpoint health", `is healthy`},
		{"endpoint status", `, 3\.7\.0, `},
		{"member list", `started, .*` + regexp.QuoteMeta(r.a.URL())},
	} {
		output, err := command(r.a, step[0]).CombinedOutput()
		require.NoError(t, err, "%s: %s", step[0], output)
		require.Regexp(t, step[1], string(output), step[0])
	}
	lines := bufio.NewScanner(events)
	for want := range strings.FieldsSeq("PUT /dir/a 1 PUT /dir/b 2 DELETE") {
		require.True(t, lines.Scan())
		require.Equal(t, want, lines.Text())
	}
	restored, err := etcdtest.Start(t, etcdtest.Restored(t, snapshot, 0)).Get(t.Context(), "foo")
	require.NoError(t, err)
	require.Equal(t, "bar", string(restored.Kvs[0].Value))
}
