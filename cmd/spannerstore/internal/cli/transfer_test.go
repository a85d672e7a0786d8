package cli

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestBackupOfEveryClusterRestoresOne(t *testing.T) {
	o, store := newCluster(t)
	before, err := store.Heads(t.Context())
	require.NoError(t, err)
	o.run("rm", "/registry2/pods/default/neighbour", "--yes")
	path := filepath.Join(t.TempDir(), "backup of today.db")
	stdout, stderr, err := o.try("export", path, "--at", before.ReadAt.Time().Format(time.RFC3339Nano))
	require.NoError(t, err)
	require.Contains(t, stdout, "Exported 10 objects")
	require.Contains(t, stderr, "exporting: 10 of 10\n")

	o.fails("already holds other data under /", "import", path)
	stdout, stderr, err = o.try("import", path, "--prefix", "registry2")
	require.NoError(t, err)
	require.Contains(t, stdout, "Imported 1 objects")
	require.Contains(t, stderr, "checking: 1\nwriting: 1 of 1\nverifying: 1 of 1\n")
	require.Contains(t, o.run("get", "pods", "neighbour", "--prefix", "/registry2"), "name: neighbour")

	link := filepath.Join(t.TempDir(), "latest.db")
	require.NoError(t, os.Symlink(path, link))
	o.fails("name a plain file", "export", link)
	o.fails("name a plain file", "export", t.TempDir())
	o.fails("no such file or directory", "export", filepath.Join(t.TempDir(), "missing", "backup.db"))
}

func TestImportFromARunningEtcd(t *testing.T) {
	source, _ := newCluster(t)
	path := filepath.Join(t.TempDir(), "backup.db")
	exported := parse[exportReport](t, source.run("export", path, "-o", "json"))
	etcd := etcdtest.Start(t, etcdtest.Restored(t, path, uint64(time.Hour)))

	o := operator{t: t, database: spannertest.NewDatabase(t)}
	o.fails("with --from-etcd", "import", etcd.URL)
	stdout, stderr, err := o.try("import", "--from-etcd", " "+etcd.URL+"/", "-o", "json")
	require.NoError(t, err)
	require.Equal(t, exported.Contents, parse[importReport](t, stdout).Contents)
	require.Contains(t, stderr, "the source's revision is above the database's")

	etcd.Stop()
	o.fails("connection refused", "import", "--from-etcd", etcd.URL)
	stdout, stderr, err = o.try("import", etcd.DBPath)
	require.NoError(t, err)
	require.Contains(t, stdout, "10 of them were there already")
	require.Contains(t, stderr, "no checksum")
}

func TestRefusedFileLeavesTheDatabaseAsItWas(t *testing.T) {
	o, store := newCluster(t)
	path := filepath.Join(t.TempDir(), "backup.db")
	exported := parse[exportReport](t, o.run("export", path, "-o", "json"))
	require.NoError(t, os.Truncate(path, exported.FileBytes/2))
	before, err := store.Heads(t.Context())
	require.NoError(t, err)

	o.fails("truncated", "import", path)
	after, err := store.Heads(t.Context())
	require.NoError(t, err)
	require.Equal(t, before.Revision, after.Revision)
}
