package cli

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/frame"
	"github.com/spannerstore/spannerstore/internal/maintain"
)

// keysIn returns the last word of each line.
func keysIn(listing string) (keys []string) {
	for line := range strings.Lines(listing) {
		fields := strings.Fields(line)
		keys = append(keys, fields[len(fields)-1])
	}
	return keys
}

func TestLs(t *testing.T) {
	o, store := newCluster(t)
	require.Equal(t, []string{"customresourcedefinitions.apiextensions.k8s.io", "events", "widgets.example.com", "health", "nodes", "pods", "secrets"},
		keysIn(o.run("ls")))
	require.Len(t, keysIn(o.run("ls", "pods")), 3)
	require.Equal(t, []string{"/registry/pods/jobs/batch"}, keysIn(o.run("ls", "pods", "-n", "jobs")))
	require.Equal(t, []string{"/registry2/pods/default/neighbour"}, keysIn(o.run("ls", "pods", "--prefix", "/registry2")))
	require.Equal(t, []string{"/registry/health"}, keysIn(o.run("ls", "/registry/he")))

	secret := parse[keyReport](t, o.run("ls", "secrets", "-o", "json"))
	require.Equal(t, stored.Encrypted, secret.Encoding)
	require.Equal(t, "aescbc:v1:key1", secret.Encryption)
	event := parse[keyReport](t, o.run("ls", "events", "-o", "json"))
	require.Equal(t, time.Hour, event.Expires.Sub(event.Time))

	stdout, stderr, err := o.try("ls", "gadgets")
	require.NoError(t, err, "a defined resource may have no objects")
	require.Empty(t, stdout)
	require.Contains(t, stderr, "no keys under /registry/example.com/gadgets/")
	o.fails("did you mean secrets?", "ls", "sekrets")
	o.fails("--namespace goes with a resource", "ls", "-n", "jobs")

	put(t, store, "/registry/odd/\x1b[2J", "")
	require.Contains(t, o.run("ls", "odd"), `"/registry/odd/\x1b[2J"`)

	completions, _, err := o.try("__complete", "get", "w")
	require.NoError(t, err)
	require.Equal(t, "widgets.example.com\n:4\n", completions)
}

func TestLsTakesKubectlsNamesAndScopes(t *testing.T) {
	o, store := newCluster(t)
	require.Equal(t, o.run("ls", "pods"), o.run("ls", "po", "-A"))
	require.Equal(t, []string{"/registry/minions/worker"}, keysIn(o.run("ls", "nodes.v1.", "-n", "shop")))
	put(t, store, "/registry/apiextensions.k8s.io/customresourcedefinitions/shelves.example.com", shelfDefinition)
	put(t, store, "/registry/example.com/shelves/top", "{}")
	require.Equal(t, []string{"/registry/example.com/shelves/top"}, keysIn(o.run("ls", "shelf", "-n", "shop")))
	require.Len(t, keysIn(o.run("ls", "crd")), 2)

	put(t, store, "/team.a/pods/default/web", podProtobuf(t, "web"))
	put(t, store, "/team.a/secrets/default/token", ciphertext)
	put(t, store, "/team.b/secrets/default/token", ciphertext)
	require.Equal(t, []string{"registry", "registry2", "team.a", "team.b"}, keysIn(o.run("ls", "--prefix", "/")))
	require.Equal(t, []string{"pods", "secrets"}, keysIn(o.run("ls", "--prefix", "/team.a")))
	require.Equal(t, o.run("--version"), o.run("version"))
}

const shelfDefinition = `{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition",` +
	`"spec":{"scope":"Cluster","names":{"kind":"Shelf","singular":"shelf"}}}`

func TestNamesAreExact(t *testing.T) {
	o, store := newCluster(t)
	const plain = "/registry/clusterroles/auditor"
	const odd = `{"apiVersion":"rbac.authorization.k8s.io/v1","kind":"ClusterRole"}`
	put(t, store, plain, "plain")
	for name, shown := range map[string]string{
		"auditor ": `auditor "`, " auditor": ` auditor"`, "auditor\t": `auditor\t"`, "auditor\u00a0": `auditor\u00a0"`, "auditor\ufe0f": `auditor\ufe0f"`,
	} {
		shown = `"/registry/clusterroles/` + shown
		o.fails("no object at "+shown, "rm", "clusterroles", name, "--yes")
		before := put(t, store, "/registry/clusterroles/"+name, odd).Revision
		require.Contains(t, o.run("ls", "clusterroles"), shown)
		require.Equal(t, odd, o.run("get", "clusterroles/"+name, "-o", "raw"))
		require.Contains(t, o.run("rm", "clusterroles", name, "--yes"), shown)
		require.Equal(t, 2, strings.Count(o.run("history", "clusterroles", name), shown))
		require.Equal(t, "revive  "+shown+"\n", o.run("restore", "clusterroles", name, "--at", fmt.Sprint(before), "--dry-run"))
		require.Equal(t, []string{plain}, keysIn(o.run("ls", "clusterroles")))
	}
	o.fails("no object", "rm", "pods", "batch", "-n", "jobs ", "--yes")
}

func TestGetWithoutANameIsAList(t *testing.T) {
	o, store := newCluster(t)
	list := func(args ...string) (names []string) {
		for _, as := range []string{"json", "yaml"} {
			var pods corev1.PodList
			require.NoError(t, yaml.UnmarshalStrict([]byte(o.run(append(args, "-o", as)...)), &pods))
			require.Equal(t, "List", pods.Kind)
			for _, pod := range pods.Items {
				names = append(names, as+":"+pod.Name+pod.Annotations["note"])
			}
		}
		return names
	}
	put(t, store, "/registry/pods/jobs/note", `{"apiVersion":"v1","kind":"Pod","metadata":{"annotations":{"note":"a\n\n b\n\n"}}}`)
	require.Equal(t, []string{"json:web", "yaml:web"}, list("get", "pods"))
	require.Equal(t, []string{"json:batch", "json:a\n\n b\n\n", "yaml:batch", "yaml:a\n\n b\n\n"}, list("get", "pods", "-n", "jobs"))
	require.Len(t, list("get", "po", "-A"), 8)
	require.Empty(t, list("get", "pods", "-n", "none"))
	o.fails("1 of 1 objects could not be decoded", "get", "secrets")
	o.fails("give its name", "get", "pods", "-o", "raw")
}

func TestGet(t *testing.T) {
	o, store := newCluster(t)
	row, err := store.Get(t.Context(), "/registry/pods/default/web")
	require.NoError(t, err)
	want := fmt.Sprintf("apiVersion: v1\nkind: Pod\nmetadata:\n  name: web\n  resourceVersion: \"%d\"\nspec:\n  containers: null\n  nodeName: worker\nstatus: {}\n", row.Revision)
	for _, args := range [][]string{{"get", "pods", "web"}, {"get", "pod/web", "-n", "default"}, {"get", row.Key}} {
		require.Equal(t, want, o.run(args...))
	}
	require.Contains(t, o.run("get", "nodes", "worker"), "kind: Node")
	require.Contains(t, o.run("get", "widgets", "one", "-o", "json"), `"size": 9007199254740993`)
	require.Contains(t, o.run("get", "widgets", "one"), `size: 9007199254740993`)

	o.fails("encrypted with aescbc:v1:key1", "get", "secrets", "token")
	require.Equal(t, ciphertext, o.run("get", "secrets", "token", "-o", "raw"))
	o.fails("no object at /registry/pods/batch or /registry/pods/default/batch", "get", "pods", "batch")
	o.fails("name one object", "rm", "pods", "--yes")
	o.fails("did you mean", "get", "widgts", "one")
}

func TestCompressedValuesReadAsTheirObjects(t *testing.T) {
	o, store := newCluster(t)
	compress := func(plain string) string { return string(frame.Pack([]byte(plain + strings.Repeat(" ", 2000)))) }
	at := fmt.Sprint(put(t, store, settingsKey, compress(settings("blue"))).Revision)
	put(t, store, settingsKey, compress(settings("red")))
	require.Equal(t, stored.Compressed, parse[keyReport](t, o.run("ls", settingsKey, "-o", "json")).Encoding)
	require.Contains(t, o.run("get", settingsKey), "red")
	require.Equal(t, compress(settings("red")), o.run("get", settingsKey, "-o", "raw"))
	require.Regexp(t, `(?m)^-.*blue.*\n\+.*red`, o.run("history", settingsKey, "--since", at, "--diff"))

	put(t, store, settingsKey, compress(settings("red"))+"damage")
	o.fails("fails its checksum", "get", settingsKey)
}

func TestRmAsksFirst(t *testing.T) {
	o, store := newCluster(t)
	const key = "/registry/secrets/default/token"
	for _, o.input = range []string{"", "\n", "no\n", "yesterday\n"} {
		_, prompt, err := o.try("rm", "secrets", "token")
		require.ErrorContains(t, err, "nothing was deleted")
		require.Contains(t, prompt, "Delete "+key)
	}
	o.beforeInput = func() { put(t, store, key, "changed while the user was thinking") }
	o.fails("has changed", "rm", "secrets", "token")
	o.beforeInput = nil

	o.input = " Y\r\n"
	require.Equal(t, key, parse[removalReport](t, o.run("rm", "secrets", "token", "-o", "json")).Deleted)
	o.fails("no object at "+key, "rm", key, "--yes")
	o.fails("no object at /registry/pods/;", "rm", "/registry/pods/", "--yes")
}

// startWatch returns the lines of a watch once it has begun, and a function that
// waits for its end.
func (o operator) startWatch(ctx context.Context, args ...string) (next func() string, wait func() error) {
	reader, writer := io.Pipe()
	cmd := New()
	cmd.SetArgs(append([]string{"watch", "--database", o.database}, args...))
	cmd.SetOut(writer)
	cmd.SetErr(writer)
	ended := make(chan error, 1)
	go func() {
		ended <- cmd.ExecuteContext(ctx)
		writer.Close()
	}()
	o.t.Cleanup(func() { reader.Close() })
	lines := bufio.NewScanner(reader)
	next = func() string {
		require.True(o.t, lines.Scan(), "the watch has ended")
		return lines.Text()
	}
	require.Contains(o.t, next(), "Watching /registry/")
	return next, func() error {
		_, err := io.Copy(io.Discard, reader)
		require.NoError(o.t, err)
		return <-ended
	}
}

func TestWatchSeesWritesAndRm(t *testing.T) {
	o, store := newCluster(t)
	ctx, interrupt := context.WithTimeout(t.Context(), 2*time.Minute)
	defer interrupt()
	nextPod, podsEnded := o.startWatch(ctx, "pods", "-n", "jobs", "-o", "json")
	put(t, store, "/registry/pods/default/web", "another namespace")
	added := put(t, store, "/registry/pods/jobs/new", podProtobuf(t, "new"))
	put(t, store, "/registry/pods/jobs/batch", ciphertext)
	o.run("rm", "pods", "new", "-n", "jobs", "-y")

	first := parse[changeReport](t, nextPod())
	require.EqualValues(t, "ADDED", first.Type)
	require.Equal(t, added.Revision, first.Revision)
	second := parse[changeReport](t, nextPod())
	require.Equal(t, changeReport{Type: "MODIFIED", Key: "/registry/pods/jobs/batch", moment: second.moment, Encoding: stored.Encrypted}, second)
	third := parse[changeReport](t, nextPod())
	require.EqualValues(t, "DELETED", third.Type)
	require.Equal(t, "new", third.Object.GetName())

	_, err := maintain.Reset(t.Context(), store, "a test")
	require.NoError(t, err)
	require.ErrorContains(t, podsEnded(), "the history has a gap")

	next, ended := o.startWatch(ctx)
	changed := put(t, store, "/registry/health", "{}")
	require.Contains(t, next(), fmt.Sprintf("%d  MODIFIED  /registry/health", changed.Revision))
	interrupt()
	require.NoError(t, ended())
}
