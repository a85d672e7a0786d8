package test

import (
	"flag"
	"os/exec"
	"path/filepath"
	"slices"
	"sort"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/transfer"
	"github.com/spannerstore/spannerstore/spannertest"
)

var earlyCommands = flag.String("write-early-fixtures", "", "record the fixtures with spannerstore-06e2949 and spannerstore-7ce1a5f in this `directory`")

// Each fixture is a database as an early release's command left it: the clusters /first/ and
// /second/ are imported, and the last command is stopped between its two commits on /half/.
var earlyFixtures = []struct {
	release string
	work    engine.State
	// floors are the prefixes for which the release kept the revision of the import.
	floors []string
}{
	{"06e2949", engine.Importing, []string{"/second/"}},
	{"7ce1a5f", engine.Importing, []string{"/first/", "/second/"}},
	{"7ce1a5f", engine.Dropping, []string{"/first/", "/second/"}},
}

func earlyCluster(prefix string) []table.Row {
	objects := 1
	if prefix == "/half/" {
		objects = revision.Slots + 2
	}
	return append(etcdtest.Numbered(prefix, objects, 4), table.Row{Key: prefix + "namespaces/kube-system", Value: []byte(`{"kind":"Namespace","apiVersion":"v1"}`)})
}

func keysAndValues(t *testing.T, database enginetest.Process, prefix string) (rows []table.Row) {
	now, err := database.Latest(t.Context())
	require.NoError(t, err)
	for row, err := range now.Rows(t.Context(), table.Prefix(prefix)) {
		require.NoError(t, err)
		rows = append(rows, table.Row{Key: row.Key, Value: row.Value})
	}
	return rows
}

func TestRowsOfEarlyReleasesBecomeRecords(t *testing.T) {
	for _, early := range earlyFixtures {
		name := early.release + "-" + string(early.work)
		path := filepath.Join("..", "testdata", "early", name+".json")
		if *earlyCommands != "" {
			recordEarlyFixture(t, early.release, early.work).write(t, path)
		}
		// open returns the database once a process of this release has opened it.
		open := func(t *testing.T) enginetest.Process {
			database := enginetest.Connect(t, readFixture(t, path).restore(t))
			require.Empty(t, keysAndValues(t, database, "\x00import"))
			require.Empty(t, keysAndValues(t, database, "\x00floor:"))
			for _, prefix := range []string{"/first/", "/second/"} {
				require.Equal(t, earlyCluster(prefix), keysAndValues(t, database, prefix))
				require.NoError(t, database.Engine.Cluster(prefix).Enter(t.Context()))
			}
			for _, prefix := range early.floors {
				imported, err := database.Get(t.Context(), prefix+"namespaces/kube-system")
				require.NoError(t, err)
				require.Greater(t, database.Inspect(prefix).Record().Began, imported.Revision, prefix)
			}
			require.NotEmpty(t, keysAndValues(t, database, "/half/"))
			require.Equal(t, early.work, database.Inspect("/half/").Record().State)
			require.ErrorContains(t, database.Engine.Cluster("/half/").Enter(t.Context()), "is unfinished")

			migrated := database.Inspect("/").Revision
			require.Equal(t, migrated, enginetest.Connect(t, database.Database()).Inspect("/").Revision, "it is done once")
			return database
		}
		t.Run(name+"/removed", func(t *testing.T) {
			database := open(t)
			if early.work == engine.Importing {
				_, err := transfer.Abort(t.Context(), database.Engine, "/", progress.Silent{})
				require.NoError(t, err)
			} else {
				_, err := transfer.PlanUndo(t.Context(), database.Inspect("/half/"), 0, nil)
				require.ErrorContains(t, err, "finish it with `spannerstore drop --prefix /half/`, after which `spannerstore restore --prefix /half/ --at TIME`")
				plan, err := transfer.PlanDrop(t.Context(), database.Inspect("/half/"))
				require.NoError(t, err)
				require.NoError(t, transfer.Drop(t.Context(), database.Engine, plan, 0, progress.Silent{}))
			}
			require.Equal(t, slices.Concat(earlyCluster("/first/"), earlyCluster("/second/")), keysAndValues(t, database, "/"))
			require.False(t, database.Busy("/"))
		})
		if early.work != engine.Importing {
			continue
		}
		whole := earlyCluster("/half/")
		for how, rows := range map[string][]table.Row{"resumed": whole, "restarted": whole[3:]} {
			t.Run(name+"/"+how, func(t *testing.T) {
				database, source := open(t), etcdtest.OpenSnapshot(t, etcdtest.WriteSnapshot(t, rows))
				_, err := transfer.Import(t.Context(), database.Engine, source, transfer.ImportOptions{Prefix: "/half/", Restart: how == "restarted", Progress: progress.Silent{}})
				require.NoError(t, err)
				require.Equal(t, rows, keysAndValues(t, database, "/half/"))
				require.NoError(t, database.Engine.Cluster("/half/").Enter(t.Context()))
			})
		}
	}
}

// recordEarlyFixture runs the commands to their end, and then reads the database as it was midway through the last.
func recordEarlyFixture(t *testing.T, release string, work engine.State) *fixture {
	database := spannertest.NewDatabase(t)
	run := func(args ...string) {
		output, err := exec.CommandContext(t.Context(), filepath.Join(*earlyCommands, "spannerstore-"+release), append(args, "--database", database)...).CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	var began time.Time
	for _, prefix := range []string{"/first/", "/second/", "/half/"} {
		began = time.Now()
		run("import", etcdtest.WriteSnapshot(t, earlyCluster(prefix)), "--prefix", prefix)
	}
	if work == engine.Dropping {
		began = time.Now()
		run("drop", "--prefix", "/half/", "--yes", "--quiet-for=0s")
	}
	rowsAfter := func(microseconds int) []map[string]string {
		return dumpRows(t, database, spanner.ReadTimestamp(began.Add(time.Duration(microseconds)*time.Microsecond)))
	}
	objects := func(rows []map[string]string) int {
		// This is "/half/" in base64.
		return len(slices.DeleteFunc(rows, func(row map[string]string) bool { return !strings.HasPrefix(row["key"], "L2hhbGYv") }))
	}
	before := objects(rowsAfter(0))
	midway := sort.Search(int(time.Since(began).Microseconds()), func(at int) bool { return objects(rowsAfter(at)) != before })
	return &fixture{DDL: schema.Statements(), Rows: rowsAfter(midway)}
}
