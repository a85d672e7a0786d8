//go:build migration

package e2e

import (
	"flag"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

var (
	lastRelease        = flag.String("last-release", "", "the `path` of the last release's kube-apiserver")
	lastReleaseCommand = flag.String("last-release-command", "", "the `path` of the last release's spannerstore")
)

// neighbour is a running cluster whose clients must notice nothing.
type neighbour struct {
	*server
	since              metav1.ListOptions
	configMaps, events watch.Interface
}

func newNeighbour(t *testing.T, s *server) neighbour {
	// ConfigMaps have a watch cache, and Events have none.
	configMaps := openWatch(t, s.client.CoreV1().ConfigMaps(namespace).Watch, metav1.ListOptions{ResourceVersion: s.createConfigMap(t, "first").ResourceVersion})
	// The selector leaves out the Events that a starting apiserver sometimes makes.
	since := metav1.ListOptions{ResourceVersion: s.createEvent(t, "first").ResourceVersion, FieldSelector: "involvedObject.kind="}
	return neighbour{s, since, configMaps, openWatch(t, s.client.CoreV1().Events(namespace).Watch, since)}
}

func (n neighbour) requireUndisturbed(t *testing.T, step string) {
	t.Helper()
	_, err := n.get(t.Context(), "/readyz")
	require.NoError(t, err, step)
	n.createConfigMap(t, step)
	requireEvent(t, n.configMaps, watch.Added, step)
	n.createEvent(t, step)
	requireEvent(t, n.events, watch.Added, step)
	then, err := n.client.CoreV1().Events(namespace).List(t.Context(), metav1.ListOptions{
		ResourceVersion: n.since.ResourceVersion, ResourceVersionMatch: metav1.ResourceVersionMatchExact, FieldSelector: n.since.FieldSelector,
	})
	require.NoError(t, err, step)
	require.Len(t, then.Items, 1)
}

func TestClustersShareADatabase(t *testing.T) {
	database, source := spannertest.NewDatabase(t), startPeer(t, "etcd")
	command := operator(database)
	onSpanner := func(prefix string) []string { return local.SpannerFlags(database, "--etcd-prefix="+prefix) }
	current, released, moving := newServer(t, onSpanner("/current")...), newServer(t, onSpanner("/released")...), newServer(t, "--etcd-servers="+source.url)
	released.Binary, moving.Binary = *lastRelease, *lastRelease
	start(t, current, released, moving)
	onEtcd := moving.createEvent(t, "on-etcd").ResourceVersion
	moving.stop(t)
	neighbours := []neighbour{newNeighbour(t, current), newNeighbour(t, released)}
	after := func(step string) {
		t.Helper()
		for _, n := range neighbours {
			n.requireUndisturbed(t, step)
		}
	}

	command.follow(t, source)
	after("following")
	moving.Flags = onSpanner("/registry")
	moving.launch(t)
	require.ErrorContains(t, moving.WaitReady(t.Context(), moving.process), "an import into /registry/ is unfinished")

	backup := filepath.Join(t.TempDir(), "current.db.gz")
	command.run(t, "export", backup, "--prefix", "/current")
	command.run(t, "import", backup, "--prefix", "/current", "--to", "/clone")
	after("cloned")
	command.run(t, "import", "--from-etcd", source.url)
	after("imported")
	require.Regexp(t, `\n/clone/ +\d+ .*\n/current/ +\d+ .*\n/registry/ +\d+ .*\n/released/ +\d+ `, command.run(t, "status"))

	clone := newServer(t, onSpanner("/clone")...)
	start(t, moving, clone)
	events := corev1.SchemeGroupVersion.WithResource("events")
	migration{server: moving}.requireExpired(t, events, onEtcd)
	migration{server: clone}.requireExpired(t, events, neighbours[0].since.ResourceVersion)
	_, err := clone.client.CoreV1().ConfigMaps(namespace).Get(t.Context(), "following", metav1.GetOptions{})
	require.NoError(t, err)
	moving.stop(t)

	command.fails(t, "is being served", "drop", "--prefix", "/clone", "--yes")
	clone.stop(t)
	command.run(t, "drop", "--prefix", "/clone", "--yes")
	require.Empty(t, storedRows(t, database, "/clone/"))
	after("dropped")
}

// lastReleaseRuns is operator.run with the last release's command.
func lastReleaseRuns(t *testing.T, database string, args ...string) string {
	t.Helper()
	command := startProgram(t, "", filepath.Base(*lastReleaseCommand), append(args, "--database", database)...)
	require.NoError(t, command.Wait(), command.Log())
	return command.Log()
}

func TestLastReleasesApiserverCannotReopenADroppedCluster(t *testing.T) {
	database := spannertest.NewDatabase(t)
	forgotten := newServer(t, local.SpannerFlags(database)...)
	forgotten.Binary = *lastRelease
	start(t, forgotten)
	forgotten.createConfigMap(t, "kept")
	require.NoError(t, forgotten.process.Signal(syscall.SIGSTOP))
	operator(database).run(t, "drop", "--prefix", "/registry", "--yes", "--quiet-for=1s")
	require.NoError(t, forgotten.process.Signal(syscall.SIGCONT))

	configMaps := forgotten.client.CoreV1().ConfigMaps(namespace)
	_, err := configMaps.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: named("late")}, metav1.CreateOptions{})
	require.Error(t, err)
	require.Empty(t, storedRows(t, database, "/registry/"))
	operator(database).run(t, "restore", "--yes")
	_, err = configMaps.Get(t.Context(), "kept", metav1.GetOptions{})
	require.NoError(t, err)
}

func TestLastReleasesTenantsDropsAndExportsOpenWhole(t *testing.T) {
	database, source, dir := spannertest.NewDatabase(t), startPeer(t, "etcd"), t.TempDir()
	require.NoError(t, source.create(t.Context(), "/registry/namespaces/default", "copied"))
	lastReleaseRuns(t, database, "tenant", "add", "blue", "--own-keys", "--quota", "1Gi", "--state", "suspended")
	lastReleaseRuns(t, database, "tenant", "add", "green")
	for _, tenant := range []string{"blue", "green"} {
		lastReleaseRuns(t, database, "import", "--from-etcd", source.url, "--tenant", tenant)
	}
	old, current := filepath.Join(dir, "old.db"), filepath.Join(dir, "current.db")
	lastReleaseRuns(t, database, "export", old)
	whole, settings := storedRows(t, database, "/"), lastReleaseRuns(t, database, "tenant", "ls")
	beforeTheDrop := time.Now().UTC().Format(time.RFC3339Nano)
	lastReleaseRuns(t, database, "drop", "--tenant", "blue", "--yes")

	operator(database).fails(t, "give --at", "restore", "--tenant", "blue", "--yes")
	operator(database).run(t, "restore", "--tenant", "blue", "--yes", "--at", beforeTheDrop)
	require.Equal(t, settings, operator(database).run(t, "tenant", "ls"))
	require.Len(t, storedRows(t, database, "/"), len(whole))
	operator(database).run(t, "export", current)

	// Each release imports the other's file.
	forwards, backwards := spannertest.NewDatabase(t), spannertest.NewDatabase(t)
	operator(database).run(t, "tenant", "add", "staging", "--own-keys")
	operator(database).fails(t, "several clusters: /blue/, /green/", "import", old, "--tenant", "staging")
	require.Contains(t, operator(forwards).run(t, "import", old), "lacks the tenants' own keys, states and quotas")
	lastReleaseRuns(t, backwards, "import", current)
	for _, copied := range []string{forwards, backwards} {
		require.Len(t, storedRows(t, copied, "/"), len(whole))
	}
}

func TestImportOfTheLastReleaseIsFinishedOrAborted(t *testing.T) {
	for name, end := range map[string]func(*peer) []string{
		"finished": func(source *peer) []string { return []string{"import", "--from-etcd", source.url} },
		"aborted":  func(*peer) []string { return []string{"import", "--abort"} },
	} {
		t.Run(name, func(t *testing.T) {
			database, source := spannertest.NewDatabase(t), startPeer(t, "etcd")
			require.NoError(t, source.create(t.Context(), "/registry/namespaces/default", "copied"))
			follower := awaitFollowing(t, startProgram(t, "", filepath.Base(*lastReleaseCommand), "import", "--from-etcd", source.url, "--follow", "--database", database))
			require.NoError(t, source.create(t.Context(), "/registry/pods/default/web", "mirrored"))
			operator(database).fails(t, "an import into /registry/ has not finished", "status")

			operator(database).run(t, end(source)...)
			_ = follower.Wait() // It must end by itself, with whichever code its release gives.
			operator(database).run(t, "status")
			if name == "aborted" {
				require.Empty(t, storedRows(t, database, "/"))
				return
			}
			source.requireCopiedTo(t, database)
		})
	}
}

func TestFollowedImportIsNotFinishedFromAnotherKine(t *testing.T) {
	database, right, wrong := spannertest.NewDatabase(t), startPeer(t, "kine"), startPeer(t, "kine")
	for _, source := range []*peer{right, wrong} {
		for _, name := range []string{"default", "kube-node-lease", "kube-public", "kube-system"} {
			require.NoError(t, source.create(t.Context(), "/registry/namespaces/"+name, "of "+source.url))
		}
	}
	command := operator(database)
	command.follow(t, right)
	command.fails(t, "not the etcd or kine that was being followed", "import", "--from-etcd", wrong.url)
	command.run(t, "import", "--from-etcd", wrong.url, "--restart")
	wrong.requireCopiedTo(t, database)
}

// This is the recipe for a cluster that keeps its Events in a second etcd.
func TestOverriddenResourceMovesLater(t *testing.T) {
	database, first, second := spannertest.NewDatabase(t), startPeer(t, "etcd"), startPeer(t, "etcd")
	override := "--etcd-servers-overrides=/events#" + second.url
	s := startServer(t, "--etcd-servers="+first.url, override)
	s.createEvent(t, "before")
	s.stop(t)
	operator(database).run(t, "import", "--from-etcd", first.url)
	first.process.Kill()

	s.Flags = local.SpannerFlags(database, override)
	start(t, s)
	held := s.createEvent(t, "between").ResourceVersion
	s.stop(t)
	operator(database).run(t, "import", "--from-etcd", second.url, "--prefix", "/registry/events", "--yes")
	second.process.Kill()

	s.Flags = local.SpannerFlags(database)
	start(t, s)
	for _, name := range []string{"before", "between"} {
		_, err := s.client.CoreV1().Events(namespace).Get(t.Context(), name, metav1.GetOptions{})
		require.NoError(t, err)
	}
	migration{server: s}.requireExpired(t, corev1.SchemeGroupVersion.WithResource("events"), held)
}
