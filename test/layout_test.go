package test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/testkit/pods"
)

const modulePath = "github.com/spannerstore/spannerstore"

func goList(t *testing.T, arguments ...string) string {
	t.Helper()
	output, err := exec.CommandContext(t.Context(), "go", append([]string{"list"}, arguments...)...).Output()
	require.NoError(t, err)
	return strings.TrimSpace(string(output))
}

func TestModuleCanBeFetchedWithoutKubernetes(t *testing.T) {
	text, err := os.ReadFile("../go.mod")
	require.NoError(t, err)
	require.NotRegexp(t, `(?m)^replace\b`, string(text))
	require.NotContains(t, string(text), "k8s.io/kubernetes ")
}

func TestImportRules(t *testing.T) {
	testSupport := regexp.MustCompile("^" + modulePath + `/(spannertest|internal/testkit.*|cmd/.*/storedtest)$`)
	kubernetesObjects := regexp.MustCompile(`^k8s\.io/(api/|apiserver/|client-go/|apimachinery/pkg/(api|runtime|watch))`)
	// A package that could name a store could read or write past the clusters' records.
	belowTheEngine := regexp.MustCompile("^" + modulePath + `/internal/(kv|feed|maintain|changestream|tuning)$`)
	mayGoBelow := regexp.MustCompile("^" + modulePath + `/internal/(engine|usage|history|kv|feed|maintain|changestream|tuning|check|check/scratch)$`)
	for line := range strings.Lines(goList(t, "-f", `{{.ImportPath}} {{join .Imports " "}}`, "../...")) {
		paths := strings.Fields(line)
		importer := paths[0]
		for _, imported := range paths[1:] {
			if strings.HasPrefix(importer, modulePath+"/internal/") && !testSupport.MatchString(importer) {
				require.NotEqual(t, modulePath, imported, "%s imports the root", importer)
				require.NotRegexp(t, kubernetesObjects, imported, "%s must deal only in bytes and revisions", importer)
			}
			if !testSupport.MatchString(importer) && !mayGoBelow.MatchString(importer) {
				require.NotRegexp(t, belowTheEngine, imported, "%s must reach Spanner through the engine", importer)
			}
			if !testSupport.MatchString(importer) {
				require.NotRegexp(t, testSupport, imported, "%s imports test support", importer)
			}
		}
	}
}

// A new Kubernetes release adds tests to the suite. This one says which.
func TestEveryUpstreamTestIsRun(t *testing.T) {
	upstream, err := filepath.Glob(filepath.Join(goList(t, "-f", "{{.Dir}}", "k8s.io/apiserver/pkg/storage/testing"), "*.go"))
	require.NoError(t, err)
	defined := namesIn(t, `(?m)^func (Run\w+)\(ctx context\.Context, t `, upstream...)
	require.Len(t, defined, map[int]int{37: 60, 38: 66}[pods.Minor])
	// It deletes several keys in one transaction of etcd's own client, which no apiserver makes.
	defined = slices.DeleteFunc(defined, func(name string) bool { return name == "RunTestWatchMultiKeyTransaction" })
	ofMinor := fmt.Sprintf("../kubernetes_1_%d_test.go", pods.Minor)
	require.Equal(t, defined, namesIn(t, `suite\.(Run\w+)`, "../store_test.go", "../watcher_test.go", ofMinor))
}

func namesIn(t *testing.T, pattern string, files ...string) (names []string) {
	for _, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		for _, match := range regexp.MustCompile(pattern).FindAllSubmatch(text, -1) {
			names = append(names, string(match[1]))
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
