//go:build migration

package e2e

import (
	"context"
	"flag"
	"fmt"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

var lastStepObjects = flag.Int("objects", 1000, "how many objects of 2 KB the source of TestLastStep has")

// The load runs from before the copy until after the apiserver is back on Spanner.
func TestLiveMigration(t *testing.T) {
	onEachPeer(t, func(t *testing.T, source *peer) {
		database := spannertest.NewDatabase(t)
		command, lastStep := operator(database), []string{"import", "--from-etcd", source.url}
		flags := []string{encryptSecretsFlag(t), "--endpoint-reconciler-type=lease", "--advertise-address=" + addressA}
		s := startServer(t, append(flags, "--etcd-servers="+source.url, "--etcd-compaction-interval=5s")...)
		defineWidgets(t, s)
		s.createSecret(t, "login", "correct horse")
		s.createEvent(t, "happened")
		writes := startLoad(t, []*server{s})
		replaceConfigMaps(t, s)

		follower := command.follow(t, source)
		writes.awaitProgress(t, s)
		source.process.Kill()
		source.start(t)
		writes.awaitProgress(t, s)
		eventually(t, func(t *assert.CollectT) { assert.Regexp(t, `(?s)trying again.*following: `, follower.Log()) })

		follower.Kill()
		source.awaitCompaction(t)
		follower = command.follow(t, source)
		require.Contains(t, follower.Log(), "compacted")
		command.fails(t, "the source is still being written", lastStep...)
		refusal := map[string]string{"etcd": "point the apiservers at replicas", "kine": "kine, which cannot be closed to writes; to move its cluster, stop the apiservers"}
		command.fails(t, refusal[source.name], "cutover", "--from-etcd", source.url, "--yes")
		writes.awaitProgress(t, s)

		s.stop(t)
		t.Log(command.run(t, lastStep...))
		require.NoError(t, follower.Wait())
		source.requireCopiedTo(t, database)
		source.process.Kill()

		s.Flags = local.SpannerFlags(database, flags...)
		start(t, s)
		writes.awaitProgress(t, s)
		writes.stop()
		writes.verify(t)
		secret, err := s.client.CoreV1().Secrets(namespace).Get(t.Context(), "login", metav1.GetOptions{})
		require.NoError(t, err)
		require.Equal(t, "correct horse", string(secret.Data["password"]))
		require.Positive(t, storedRows(t, database, migratedEventKey)[migratedEventKey].TTL)
		t.Log(writes)
	})
}

// By default, an open watch keeps an apiserver running for a minute after SIGTERM.
func TestLiveMigrationNeedNotWaitForAnApiserverToExit(t *testing.T) {
	source, database := startPeer(t, "etcd"), spannertest.NewDatabase(t)
	s := startServer(t, "--etcd-servers="+source.url, "--endpoint-reconciler-type=lease", "--advertise-address="+addressA, "--shutdown-watch-termination-grace-period=0s")
	openWatch(t, s.client.CoreV1().ConfigMaps(namespace).Watch, metav1.ListOptions{})
	follower := operator(database).follow(t, source)
	require.NoError(t, s.process.Signal(syscall.SIGTERM))
	signalled := time.Now()
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		announced, err := source.client.Get(ctx, "/registry/masterleases/"+addressA)
		require.NoError(t, err)
		assert.Empty(t, announced.Kvs)
	})

	t.Log(operator(database).run(t, "cutover", "--from-etcd", source.url, "--yes"))
	switched := time.Since(signalled)
	require.NoError(t, follower.Wait())
	require.NoError(t, s.process.Wait())
	t.Logf("after SIGTERM, the cutover had ended in %.1f s, and the apiserver in %.1f s", switched.Seconds(), time.Since(signalled).Seconds())
	source.requireCopiedTo(t, database)
}

// replaceConfigMaps adds creates and deletes to a load of updates. They fail while the server is down.
func replaceConfigMaps(t *testing.T, s *server) {
	var writer sync.WaitGroup
	t.Cleanup(writer.Wait)
	configMaps, n := s.client.CoreV1().ConfigMaps(namespace), 0
	writer.Go(func() {
		wait.UntilWithContext(t.Context(), func(ctx context.Context) {
			n++
			_, _ = configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: named(fmt.Sprint("brief-", n))}, metav1.CreateOptions{})
			_ = configMaps.Delete(ctx, fmt.Sprint("brief-", n-20), metav1.DeleteOptions{})
		}, writePause)
	})
}

// awaitCompaction waits until the present has been compacted away.
func (p *peer) awaitCompaction(t *testing.T) {
	t.Helper()
	ctx := t.Context()
	now, err := p.client.Get(ctx, "/")
	require.NoError(t, err)
	eventually(t, func(t *assert.CollectT) {
		_, err := p.client.Get(ctx, "/registry/namespaces/", clientv3.WithPrefix(), clientv3.WithRev(now.Header.Revision))
		assert.ErrorIs(t, err, rpctypes.ErrCompacted)
	})
}

// It logs the time from the start of the command's process to its end.
func TestLastStep(t *testing.T) {
	const writers, lateWrites = 20, 500
	onEachPeer(t, func(t *testing.T, source *peer) {
		fill := func(name string, objects int) {
			var filling sync.WaitGroup
			for writer := range writers {
				filling.Go(func() {
					for i := writer; i < objects && !t.Failed(); i += writers {
						assert.NoError(t, source.create(t.Context(), fmt.Sprintf("/registry/configmaps/%s/%06d", name, i), strings.Repeat("x", 2000)))
					}
				})
			}
			filling.Wait()
		}
		fill("early", *lastStepObjects)
		database := spannertest.NewDatabase(t)
		started := time.Now()
		follower := operator(database).follow(t, source)
		copied := time.Since(started)
		// With the follower gone, these are all left to the last step.
		require.NoError(t, follower.Stop())
		fill("late", lateWrites)
		require.NoError(t, source.create(t.Context(), "another-program", "value"))

		started = time.Now()
		report := operator(database).run(t, "import", "--from-etcd", source.url)
		t.Logf("%d objects: copy and verification %.1f s, last step %.1f s", *lastStepObjects, copied.Seconds(), time.Since(started).Seconds())
		require.Contains(t, report, fmt.Sprintf("with %d more objects written", lateWrites))
		require.Contains(t, report, "leaves out 1 key with no leading slash")
		source.requireCopiedTo(t, database)
	})
}
