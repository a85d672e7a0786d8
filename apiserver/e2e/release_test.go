package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

// release is the directory of an unpacked archive from `make dist`.
type release string

// unpackRelease builds an archive, and checks and unpacks it as a user would.
func unpackRelease(t *testing.T) release {
	t.Helper()
	const version = "v0.0.0-test"
	name := "spannerstore-" + version + "-" + runtime.GOOS + "-" + runtime.GOARCH
	dist, elsewhere := t.TempDir(), t.TempDir()
	runIn(t, checkout, "make", "dist", "DIST="+dist, "VERSION="+version, "GZIP_LEVEL=1")
	archive, err := os.ReadFile(filepath.Join(dist, name+".tar.gz"))
	require.NoError(t, err)
	sums, err := os.ReadFile(filepath.Join(dist, "SHA256SUMS"))
	require.NoError(t, err)
	require.Equal(t, fmt.Sprintf("%x  %s.tar.gz\n", sha256.Sum256(archive), name), string(sums))
	runIn(t, elsewhere, "tar", "-xzf", filepath.Join(dist, name+".tar.gz"))

	r := release(filepath.Join(elsewhere, name))
	require.Contains(t, r.spannerstore(t, "--version"), version)
	versions, err := os.ReadFile(r.path("VERSIONS"))
	require.NoError(t, err)
	require.Equal(t, "spannerstore "+version+"\nkubernetes "+kubeVersion+"\n", string(versions))
	require.Equal(t, "Kubernetes "+kubeVersion+"\n", runIn(t, string(r), r.path("kube-apiserver"), "--version"))
	require.FileExists(t, r.path("LICENSE"))
	return r
}

func (r release) path(file string) string { return filepath.Join(string(r), file) }

// spannerstore runs the operator's command, and returns its standard output.
func (r release) spannerstore(t *testing.T, args ...string) string {
	t.Helper()
	return runIn(t, string(r), r.path("spannerstore"), args...)
}

// runIn returns the standard output of a program that must succeed.
func runIn(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	stdout, err := cmd.Output()
	require.NoError(t, err, "%s\n%s%s", cmd, stdout, &stderr)
	return string(stdout)
}
