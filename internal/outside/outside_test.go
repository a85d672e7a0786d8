//go:build git

// Package outside tests this module as another module meets it.
package outside

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/spannertest"
)

const module = "github.com/spannerstore/spannerstore"

func TestMain(m *testing.M) { os.Exit(spannertest.Run(m)) }

func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	stdout, err := cmd.Output()
	require.NoError(t, err, "%s\n%s", cmd, &stderr)
	return strings.TrimSpace(string(stdout))
}

// publish commits the checkout's files, edits included, to a new repository,
// which git then reads in place of the module's own URL. It returns the commit.
func publish(t *testing.T, checkout string) string {
	t.Helper()
	repository := t.TempDir()
	settings := [][2]string{
		{"url.file://" + repository + ".insteadOf", "https://" + module},
		{"user.name", "test"},
		{"user.email", "test@example.com"},
	}
	t.Setenv("GIT_CONFIG_GLOBAL", os.DevNull)
	t.Setenv("GIT_CONFIG_COUNT", fmt.Sprint(len(settings)))
	for i, setting := range settings {
		t.Setenv(fmt.Sprint("GIT_CONFIG_KEY_", i), setting[0])
		t.Setenv(fmt.Sprint("GIT_CONFIG_VALUE_", i), setting[1])
	}
	t.Setenv("GIT_ALLOW_PROTOCOL", "file")
	t.Setenv("GOPRIVATE", module)

	run(t, repository, "git", "init", "--bare")
	git := func(args ...string) string {
		return run(t, checkout, "git", append([]string{"--git-dir", repository, "--work-tree", checkout}, args...)...)
	}
	git("add", "--all")
	git("commit", "--message", "The working tree")
	return git("rev-parse", "HEAD")
}

// forgetAfterwards takes the version that dir requires out of the module cache.
// A cache of the test's own would mean compiling every dependency again.
func forgetAfterwards(t *testing.T, dir string) {
	t.Helper()
	unpacked, goMod, _ := strings.Cut(run(t, dir, "go", "list", "-m", "-f", "{{.Dir}}\n{{.GoMod}}", module), "\n")
	downloads, err := filepath.Glob(strings.TrimSuffix(goMod, "mod") + "*")
	require.NoError(t, err)
	t.Cleanup(func() {
		for _, path := range append(downloads, unpacked) {
			assert.NoError(t, os.RemoveAll(path))
		}
	})
}

func TestAnotherModuleGetsThisOneAndServes(t *testing.T) {
	checkout, err := filepath.Abs(filepath.Join("..", ".."))
	require.NoError(t, err)
	commit := publish(t, checkout)
	t.Setenv("GOWORK", "off")
	t.Setenv("CGO_ENABLED", "0")
	// With the user's compiler flags, the build finds its dependencies compiled.
	t.Setenv("GOFLAGS", run(t, checkout, "go", "env", "GOFLAGS")+" -mod=mod -modcacherw -buildvcs=false")

	// A copy of the example cannot reach this module's internal packages.
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(filepath.Join(checkout, "examples", "notes-apiserver"))))
	// With the sums at hand, the checksum database is not asked again.
	run(t, dir, "cp", filepath.Join(checkout, "go.sum"), ".")
	run(t, dir, "go", "mod", "init", "example.com/notes")
	run(t, dir, "go", "get", module+"@"+commit)
	forgetAfterwards(t, dir)
	run(t, dir, "go", "build", "-ldflags=-s -w", "-o", "notes", ".")
	assert.NotContains(t, run(t, dir, "go", "mod", "edit", "-print"), "k8s.io/kubernetes ")

	notes := "https://" + serve(t, filepath.Join(dir, "notes")) + "/apis/notes.example.com/v1/notes"
	// The example's certificate is self-signed, and never leaves its memory.
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}}
	statusOf := func(t require.TestingT, method, url, body string) int {
		request, err := http.NewRequest(method, url, strings.NewReader(body))
		require.NoError(t, err)
		request.Header.Set("Content-Type", "application/json")
		response, err := client.Do(request)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		return response.StatusCode
	}
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.Equal(t, http.StatusOK, statusOf(t, http.MethodGet, notes, ""))
	}, 2*time.Minute, 100*time.Millisecond)
	require.Equal(t, http.StatusCreated, statusOf(t, http.MethodPost, notes, `{"apiVersion":"notes.example.com/v1","kind":"Note","metadata":{"name":"hello"}}`))
	require.Equal(t, http.StatusOK, statusOf(t, http.MethodGet, notes+"/hello", ""))
}

// serve runs the server until the test ends, and returns its address.
func serve(t *testing.T, binary string) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, listener.Close())
	var log bytes.Buffer
	server := exec.Command(binary, fmt.Sprint("--secure-port=", listener.Addr().(*net.TCPAddr).Port),
		"--storage-backend=spanner", "--spanner-database="+spannertest.NewDatabase(t))
	server.Stderr = &log
	require.NoError(t, server.Start())
	t.Cleanup(func() {
		assert.NoError(t, server.Process.Signal(syscall.SIGTERM))
		assert.NoError(t, server.Wait(), "%s", &log)
	})
	return listener.Addr().String()
}
