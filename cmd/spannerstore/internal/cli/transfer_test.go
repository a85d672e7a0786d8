package cli

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/transfer"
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

	o.fails("already has other data under /", "import", path)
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

func TestExportPipesIntoImport(t *testing.T) {
	o, _ := newCluster(t)
	stream, stderr, err := o.try("export", "-", "--gzip")
	require.NoError(t, err)
	require.True(t, strings.HasPrefix(stream, gzipSignature))
	require.Contains(t, stderr, "Exported 10 objects")

	piped := operator{t: t, database: o.database, input: stream}
	piped.fails("would leave out 1 key outside /registry/", "import", "-", "--to", "clone")
	stdout, stderr, err := piped.try("import", "-", "--prefix", "registry", "--to", "clone")
	require.NoError(t, err)
	require.Contains(t, stdout, "Imported 9 objects")
	require.Contains(t, stderr, "leaves out 1 key outside /registry/")
	require.Contains(t, o.run("get", "pods", "web", "--prefix", "/clone"), "name: web")

	path := filepath.Join(t.TempDir(), "backup.db.gz")
	o.run("export", path)
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	require.True(t, strings.HasPrefix(string(content), gzipSignature))

	require.Empty(t, o.fails("no whole snapshot was written", "export", "-", "--prefix", "/typo"))
	o.fails("cannot read standard input: it is empty", "import", "-")
	o.fails("| gcloud storage cp - URL", "export", "gs://backups/cluster.db")
	o.fails("gcloud storage cat URL |", "import", "gs://backups/cluster.db")
}

const gzipSignature = "\x1f\x8b"

func TestExportWarnsOfObjectsTooLargeForEtcd(t *testing.T) {
	o, store := newCluster(t)
	put(t, store, "/registry/configmaps/default/large", strings.Repeat("x", 1600<<10))
	_, stderr, err := o.try("export", filepath.Join(t.TempDir(), "backup.db"))
	require.NoError(t, err)
	require.Regexp(t, `Warning: .* the 1 object below.* --max-request-bytes=3145728.*\n +/registry/configmaps/default/large\n$`, stderr)
}

// onOutput is a standard error that calls run when text first appears.
type onOutput struct {
	strings.Builder
	text string
	run  func()
}

func (o *onOutput) Write(p []byte) (int, error) {
	seen := strings.Contains(o.String(), o.text)
	o.Builder.Write(p)
	if !seen && strings.Contains(o.String(), o.text) {
		o.run()
	}
	return len(p), nil
}

func (o operator) runWith(ctx context.Context, stderr *onOutput, args ...string) (stdout string) {
	o.t.Helper()
	var out strings.Builder
	cmd := New()
	cmd.SetArgs(append(args, "--database="+o.database))
	cmd.SetOut(&out)
	cmd.SetErr(stderr)
	require.NoError(o.t, cmd.ExecuteContext(ctx))
	return out.String()
}

func TestRehearsalCountsWhatItLeavesBehind(t *testing.T) {
	etcd, o := etcdtest.Start(t), operator{t: t, database: spannertest.NewDatabase(t)}
	for _, key := range []string{"/registry/a", "/registry/b", "/calico/a", "/calico/b", "/registry2/a", "cilium/a", "compact_rev_key"} {
		etcd.Set(t, key, "value")
	}
	o.fails("would leave out 1 key with no leading slash", "import", "--from-etcd", etcd.URL)
	stderr := &onOutput{text: "checking", run: func() {
		etcd.Set(t, "/registry/late", "value")
		etcd.Set(t, "/calico/late", "not the cluster's")
		_, err := etcd.Delete(t.Context(), "/registry/a")
		require.NoError(t, err)
	}}
	report := parse[importReport](t, o.runWith(t.Context(), stderr, "import", "--from-etcd", etcd.URL, "--prefix", "/registry", "--rehearsal", "-o", "json"))
	require.EqualValues(t, 2, report.Missed)
	require.Equal(t, transfer.Skipped{OutsidePrefix: 3, WithoutSlash: 1}, report.Skipped)
	for _, warning := range []string{"the database lacks 2 writes", "3 keys outside /registry/", "1 key with no leading slash"} {
		require.Contains(t, stderr.String(), warning)
	}
}

func TestFollowIsInterruptedAndFinished(t *testing.T) {
	etcd, o := etcdtest.Start(t), operator{t: t, database: spannertest.NewDatabase(t)}
	etcd.Set(t, "/registry/pods/default/early", podProtobuf(t, "early"))
	o.fails("only a running etcd or kine can be followed", "import", "snapshot.db", "--follow")
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	stderr := &onOutput{text: "following: at source revision 2, lag 0.0 s", run: interrupt}
	require.Contains(t, o.runWith(ctx, stderr, "import", "--from-etcd", etcd.URL, "--follow"), "Stopped following at source revision 2.")
	require.Contains(t, o.fails("needs attention", "status"), "it has followed its source to revision 2")

	etcd.Set(t, "/registry/pods/default/late", podProtobuf(t, "late"))
	stdout, warnings, err := o.try("import", "--from-etcd", etcd.URL)
	require.NoError(t, err)
	require.Contains(t, stdout, "with 1 more objects written")
	require.Empty(t, warnings)
	require.Contains(t, o.run("get", "pods", "late"), "name: late")
	o.run("status")
}
