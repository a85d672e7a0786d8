package transfer

import (
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
)

func TestEtcdRestoresAnExport(t *testing.T) {
	want := etcdtest.Numbered("/registry/", 60, 50)
	want[1].TTL = time.Hour
	store := newStore(t)
	imported, err := Import(t.Context(), store.Engine, sourceOf(t, want), registry)
	require.NoError(t, err)
	write(t, store, table.Write{Key: "/other/a", Value: []byte("another cluster")})
	first, err := store.Get(t.Context(), want[0].Key)
	require.NoError(t, err)

	path := filepath.Join(t.TempDir(), "backup.db")
	var issued revision.Revision
	result, err := Export(t.Context(), store.Engine, path, ExportOptions{Prefix: "/registry/", Progress: &hook{phase: "exporting", run: func() {
		require.NoFileExists(t, path)
		issued = write(t, store, table.Write{Key: want[59].Key, Value: []byte("too late")}).Revision
	}}})
	require.NoError(t, err)
	require.Equal(t, imported.Contents, result.Contents)
	info, err := os.Stat(path)
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o600), info.Mode())
	require.Equal(t, info.Size(), result.FileBytes)

	status, err := snapshot.NewV3(zap.NewNop()).Status(path)
	require.NoError(t, err)
	require.Equal(t, len(want), status.TotalKey)
	require.EqualValues(t, result.EtcdRevision, status.Revision)

	for _, bump := range []uint64{0, 1000} {
		etcd := etcdtest.Start(t, etcdtest.Restored(t, path, bump))
		etcdtest.RequireRows(t, want, etcdtest.Collect(t, etcdtest.OpenSource(t, etcd.URL), "/"))
		got, err := etcd.Get(t.Context(), first.Key)
		require.NoError(t, err)
		require.EqualValues(t, first.Revision, got.Kvs[0].ModRevision)
		require.Equal(t, int64(result.EtcdRevision)+int64(bump), got.Header.Revision)

		resumed := <-etcd.Watch(t.Context(), "/", clientv3.WithPrefix(), clientv3.WithRev(int64(issued)+1))
		require.ErrorIs(t, resumed.Err(), rpctypes.ErrCompacted)

		_, err = etcd.Compact(t.Context(), etcd.Set(t, first.Key, "next"), clientv3.WithCompactPhysical())
		require.NoError(t, err)
		require.Len(t, etcdtest.Collect(t, etcdtest.OpenSnapshot(t, etcd.Save(t)), "/"), len(want))
	}
}

func TestExportAtAPastTime(t *testing.T) {
	store := newStore(t)
	old := write(t, store, table.Write{Key: "/registry/a", Value: []byte("old"), TTL: time.Hour}).Revision
	then := heads(t, store).ReadAt
	write(t, store, table.Write{Key: "/registry/a", Delete: true})
	issued, err := maintain.Reset(t.Context(), store.Store, "the floor hides nothing from an export")
	require.NoError(t, err)

	path := filepath.Join(t.TempDir(), "backup.db")
	result, err := Export(t.Context(), store.Engine, path, ExportOptions{Prefix: "/", At: then.Time(), Progress: progress.Silent{}})
	require.NoError(t, err)
	require.Equal(t, then.Time(), result.Time)
	require.Greater(t, result.EtcdRevision, issued+1)
	left := (time.Hour - then.Sub(old.Timestamp()) + time.Second - 1).Truncate(time.Second)
	require.Equal(t, []table.Row{{Key: "/registry/a", Value: []byte("old"), TTL: left}}, etcdtest.Collect(t, etcdtest.OpenSnapshot(t, path), "/"))
}

func TestFailedExportKeepsTheLastBackup(t *testing.T) {
	store := newStore(t)
	write(t, store, table.Write{Key: "/other/a"})
	interrupt(t, store, sourceOf(t, etcdtest.Numbered("/registry/", engine.BatchWrites+1, 50)))
	path := etcdtest.WriteSnapshot(t, etcdtest.Numbered("/yesterday/", 1, 1))
	now := heads(t, store).ReadAt.Time()
	interruptible, cancel := context.WithCancel(t.Context())
	defer cancel()

	yesterday, err := os.ReadFile(path)
	require.NoError(t, err)
	for _, test := range []struct {
		options ExportOptions
		want    string
	}{
		{ExportOptions{Prefix: "/registry/"}, "import into /registry/ is unfinished"},
		{ExportOptions{Prefix: "/typo/"}, "no objects under /typo/"},
		{ExportOptions{Prefix: "/other/", At: now.Add(time.Hour)}, "in the future"},
		{ExportOptions{Prefix: "/other/", At: now.Add(-48 * time.Hour)}, "version retention"},
		{ExportOptions{Prefix: "/other/", Progress: &hook{phase: "exporting", run: cancel}}, "canceled"},
	} {
		_, err := Export(interruptible, store.Engine, path, test.options)
		require.ErrorContains(t, err, test.want)
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		require.Equal(t, yesterday, content)
		files, err := os.ReadDir(filepath.Dir(path))
		require.NoError(t, err)
		require.Len(t, files, 1)
	}
}

func TestCompressedStreamIsASnapshotThatEtcdRestores(t *testing.T) {
	want, store := etcdtest.Numbered("/registry/", 60, 500), newFakeStore(t)
	fill(t, store, want)
	var stream bytes.Buffer
	result, err := ExportTo(t.Context(), store.Engine, &stream, ExportOptions{Prefix: "/", Gzip: true, Progress: progress.Silent{}})
	require.NoError(t, err)
	require.EqualValues(t, stream.Len(), result.FileBytes)

	unpacked, err := gzip.NewReader(&stream)
	require.NoError(t, err)
	content, err := io.ReadAll(unpacked)
	require.NoError(t, err)
	require.Equal(t, want, heldBy(t, etcdtest.Start(t, etcdtest.Restored(t, etcdtest.WriteFile(t, content), 0)).Client))
}

// A real etcd is the oracle: it must refuse an apiserver's update of just the objects that are named.
func TestExportNamesWhatEtcdCouldNotWriteAgain(t *testing.T) {
	const limit = 1536 << 10
	store := newFakeStore(t)
	entries := []table.Row{
		{Key: "/registry/a", Value: make([]byte, limit-1000)},
		{Key: "/registry/b", Value: make([]byte, limit-10)},
		{Key: "/registry/c", Value: make([]byte, table.MaxValueBytes-1000)},
	}
	fill(t, store, entries)
	path := filepath.Join(t.TempDir(), "backup.db")
	result, err := Export(t.Context(), store.Engine, path, ExportOptions{Prefix: "/", Progress: progress.Silent{}})
	require.NoError(t, err)

	refusedBy := func(etcd *etcdtest.Server) (refused []string) {
		for _, entry := range entries {
			_, err := etcd.Txn(t.Context()).If(clientv3.Compare(clientv3.ModRevision(entry.Key), ">", 0)).
				Then(clientv3.OpPut(entry.Key, string(entry.Value))).Else(clientv3.OpGet(entry.Key)).Commit()
			if err != nil {
				refused = append(refused, entry.Key)
			}
		}
		return refused
	}
	require.Equal(t, []string{"/registry/b", "/registry/c"}, result.Oversized)
	require.Equal(t, result.Oversized, refusedBy(etcdtest.Start(t, etcdtest.Restored(t, path, 0))))
	require.Empty(t, refusedBy(etcdtest.Start(t, etcdtest.Restored(t, path, 0), func(config *embed.Config) { config.MaxRequestBytes = 3 << 20 })))
}
