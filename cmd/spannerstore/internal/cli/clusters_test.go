package cli

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/spannertest"
)

// newTeams returns a database with the clusters /team/a/ and /team/b/, and the revision at which they were whole.
func newTeams(t *testing.T) (operator, enginetest.Process, string) {
	o := operator{t: t, database: spannertest.NewDatabase(t)}
	server := enginetest.Connect(t, o.database)
	require.NoError(t, maintain.PrepareToWrite(t.Context(), server.Store))
	var last table.Result
	for _, prefix := range []string{"/team/a/", "/team/b/"} {
		var err error
		last, err = server.Engine.Cluster(prefix).Write(t.Context(), table.Write{Key: prefix + "configmaps/shop/settings", Value: []byte(settings("blue"))})
		require.NoError(t, err)
	}
	return o, server, fmt.Sprint(last.Revision)
}

func TestAWrongPrefixIsAnErrorThatListsTheClusters(t *testing.T) {
	o, _, whole := newTeams(t)
	for _, command := range [][]string{
		{"history", "-n", "shop"}, {"history"}, {"restore", "--at", whole, "--all", "--yes"}, {"ls", "--at", whole}, {"get", "cm", "settings", "-n", "shop"},
	} {
		o.fails("there are under /team/a/, /team/b/", command...)
		o.fails("there are under /team/a/, /team/b/", append(command, "--prefix", "/taem/a")...)
	}
	for _, command := range [][]string{{"restore", "--at", whole, "--all", "--prune", "--yes"}, {"history", "-n", "shop"}, {"drop", "--yes"}} {
		o.fails(`/team/ contains the cluster "/team/a/"`, append(command, "--prefix", "/team")...)
		o.fails("only a part of the cluster /team/a/", append(command, "--prefix", "/team/a/configmaps")...)
	}
	require.Regexp(t, `\n/team/a/ +1 .* serving\n/team/b/ +1 .* serving\n\nNo problems found`, o.run("status"))
}

func TestRestoreUndoesADropUntilTheNameIsUsedAgain(t *testing.T) {
	o, server, whole := newTeams(t)
	drop, restore := []string{"drop", "--prefix", "/team/a", "--yes", "--quiet-for=0s"}, []string{"restore", "--prefix", "/team/a", "--all", "--yes", "--at", whole}
	before := keysIn(o.run("ls", "/"))
	o.run(drop...)
	o.fails("undo that with `spannerstore restore --prefix /team/a/`", "restore", "--prefix", "/team/a/typo", "--yes")
	o.run(restore...)
	require.Equal(t, before, keysIn(o.run("ls", "/")))

	// A drop that was stopped in time can be undone too.
	server.Claim("/team/a/", engine.Dropping)
	o.fails("`spannerstore drop --prefix /team/a/`", restore...)
	o.fails("`spannerstore drop --prefix /team/a/`", "import", "--abort")
	o.run("restore", "--prefix", "/team/a", "--yes")
	require.Equal(t, before, keysIn(o.run("ls", "/")))

	o.run(drop...)
	o.run("open", "--prefix", "/team/a", "--yes")
	_, err := server.Engine.Cluster("/team/a/").Write(t.Context(), table.Write{Key: "/team/a/another/cluster"})
	require.NoError(t, err)
	o.fails("the earliest usable time is", restore...)
}

func TestRestoreStopsAtTheImport(t *testing.T) {
	o, _, beforeTheImport := newTeams(t)
	entries := etcdtest.Numbered("/registry/", 3, 50)
	o.run("import", etcdtest.WriteSnapshot(t, entries))
	_, _, err := o.try("restore", "--all", "--prune", "--yes", "--at", beforeTheImport)
	require.ErrorContains(t, err, "the earliest usable time is")
	o.run("restore", "--all", "--prune", "--yes", "--at", regexp.MustCompile(`earliest usable time is (\S+)`).FindStringSubmatch(err.Error())[1])
	require.Len(t, keysIn(o.run("ls", "/registry/")), len(entries))
}

func TestExportNamesTheClusterThatItLeavesOut(t *testing.T) {
	o, server, _ := newTeams(t)
	server.Claim("/team/b/", engine.Importing)
	stdout, stderr, err := o.try("export", filepath.Join(t.TempDir(), "backup.db"))
	require.NoError(t, err)
	require.Contains(t, stdout+stderr, "/team/b/")
}

func TestImportThatWasStoppedByASignalWritesNothingAfterAnAbort(t *testing.T) {
	o, server, _ := newTeams(t)
	snapshot := etcdtest.WriteSnapshot(t, etcdtest.Numbered("/registry/", 20*engine.BatchWrites, 50))
	frozen := exec.CommandContext(t.Context(), os.Args[0], "import", snapshot, "--database", o.database)
	frozen.Env = append(os.Environ(), asCommandVariable+"=1")
	pipe, err := frozen.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, frozen.Start())
	testkit.Eventually(t, "the import writes", func() bool {
		first, err := server.Inspect("/registry/").Present.First(t.Context(), table.Prefix("/registry/"))
		return err == nil && first != nil
	})
	require.NoError(t, frozen.Process.Signal(syscall.SIGSTOP))
	o.run("import", "--abort")
	aborted := server.Inspect("/").Revision

	require.NoError(t, frozen.Process.Signal(syscall.SIGCONT))
	said, err := io.ReadAll(pipe)
	require.NoError(t, err)
	require.Error(t, frozen.Wait())
	require.Contains(t, string(said), "another command has taken over /registry/")
	require.Equal(t, aborted, server.Inspect("/").Revision)
}

func TestOnlyALongReadOfTheHistoryShowsProgress(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		var shown strings.Builder
		report := historyProgress(&shown)
		for read := time.Duration(0); read < 7*time.Minute; read += time.Minute {
			report(read, time.Hour)
			time.Sleep(time.Second)
		}
		require.Equal(t, "reading the history: 5m0s of 1h0m0s\n", shown.String())
	})
}
