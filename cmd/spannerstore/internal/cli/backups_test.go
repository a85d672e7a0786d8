package cli

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/internal/transfer"
	"github.com/spannerstore/spannerstore/spannertest"
)

// commandsUnder returns the arguments of each spannerstore command in a section of the manual, with its variables replaced.
func commandsUnder(t *testing.T, heading string, variables map[string]string) (commands [][]string) {
	page, err := os.ReadFile("../../../../docs/backup.md")
	require.NoError(t, err)
	_, section, found := strings.Cut(string(page), "# "+heading+"\n")
	require.True(t, found, heading)
	section, _, _ = strings.Cut(section, "\n#")
	for _, line := range regexp.MustCompile(`(?m)^ *spannerstore ([^#\n]*)`).FindAllStringSubmatch(section, -1) {
		commands = append(commands, strings.Fields(os.Expand(line[1], func(name string) string { return variables[name] })))
	}
	return commands
}

func namesIn(t *testing.T, directory string) []string {
	names, err := filepath.Glob(filepath.Join(directory, "*"))
	require.NoError(t, err)
	return names
}

func TestTheRunbookBringsBackADatabaseWithAllItsTenants(t *testing.T) {
	lost, backups := newMixedHost(t), t.TempDir()
	for _, key := range []string{"/registry/namespaces/default", "/ant/secrets/default/a", "/cat/secrets/default/c"} {
		put(t, lost.store(), key, string(configMap("any").Value()))
	}
	lost.run("export", backups, "--keep", "3", "--each-tenant", "--gzip")
	want, backup := lost.settings(), namesIn(t, backups)[0]

	next := host{operator: operator{t: t, database: spannertest.DatabaseName(t)}, authority: certs.NewAuthority()}
	steps := commandsUnder(t, "I have lost a database with all its tenants", map[string]string{"BACKUP": backup, "NEXT": t.TempDir()})
	require.Len(t, steps, 7)
	for _, step := range steps {
		next.run(step...)
		if step[len(step)-1] == "--dry-run" {
			require.Empty(t, next.run("ls", "/"))
			require.Empty(t, next.settings())
		}
	}
	next.run("import", "--each-tenant", backup)
	require.Equal(t, want, next.settings())
	require.Equal(t, keysIn(lost.run("ls", "/")), keysIn(next.run("ls", "/")))
	next.url = serveTLS(t, next.authority, t.TempDir(), "--tenants", "--database="+next.database)
	next.refuses("ant", "suspended")
	next.refuses("gone", "has been dropped")
	require.Equal(t, beesKeys, contentsOf(t, next.client("bee"), ""))
}

func TestADirectoryOfTenantsSaysWhatItLacks(t *testing.T) {
	h, each := newMixedHost(t), t.TempDir()
	h.run("export", "--each-tenant", each)
	h.run("tenant", "rm", "cat", "--yes")
	h.run("export", "--each-tenant", each)
	next := operator{t: t, database: spannertest.NewDatabase(t)}
	require.NoError(t, os.Rename(filepath.Join(each, "cat.db"), filepath.Join(each, "ant.db")))
	next.fails("ant.db is not the file that this export wrote", "verify", each)
	next.fails("were not imported: ant", "import", "--each-tenant", each, "--dry-run")
	require.NoError(t, os.Rename(filepath.Join(each, "ant.db"), filepath.Join(each, "cat.db")))
	next.fails("lacks the files of these tenants: ant", "verify", each)
	next.fails("lacks the files of these tenants: ant", "import", "--each-tenant", each)
	require.Equal(t, "dropped", next.settings()["cat"].State, "its file is left from an earlier export")
	require.Contains(t, next.run("ls", "/bee/"), "secrets/default/b")
	next.fails("import them all with --each-tenant", "import", each)

	require.NoError(t, os.Remove(filepath.Join(each, transfer.TenantListName)))
	require.NoError(t, os.WriteFile(filepath.Join(each, "ant.db"), []byte("damaged"), 0o600))
	next = operator{t: t, database: spannertest.NewDatabase(t)}
	next.fails("these tenants were not imported: ant;", "import", "--each-tenant", each)
	require.Len(t, next.settings(), 2)
}

func TestATenantsExportImportsWithOnlyItsName(t *testing.T) {
	h := newHost(t)
	h.put("ant", "/ant/registry/pods/a/b", "ant's")
	file := h.exported("--tenant", "ant")
	h.run("tenant", "add", "bee")
	plan := parse[importPlanReport](t, h.run("import", file, "--tenant", "bee", "--dry-run", "-o", "json"))
	require.Equal(t, []transfer.ImportPart{{From: "/ant/", To: "/bee/", Objects: 1, Bytes: 27}}, plan.Parts)
	require.Empty(t, contentsOf(t, h.client("bee"), "/bee/"))
	h.run("import", file, "--tenant", "bee")
	require.Equal(t, map[string]string{"/bee/registry/pods/a/b": "ant's"}, contentsOf(t, h.client("bee"), "/bee/"))
	require.Contains(t, h.run("import", file, "--tenant", "bee", "--dry-run"), "It would write nothing")

	h.put("bee", "/bee/registry/pods/a/b", "changed")
	h.fails("already has other data", "import", file, "--tenant", "bee", "--dry-run")
	h.run("tenant", "rm", "ant", "--yes")
	_, notes, err := h.try("import", file, "--tenant", "ant", "--dry-run")
	require.NoError(t, err)
	require.Contains(t, notes, "it would ask first: The import ends the chance to undo")
	h.run("restore", "--tenant", "ant", "--yes")
}

func TestKeepDeletesOnlyItsOwnOlderExports(t *testing.T) {
	o, _ := newCluster(t)
	other, _ := newCluster(t)
	dir := t.TempDir()
	require.Contains(t, o.run("status"), "Last complete export:  none noted")
	require.NoError(t, os.WriteFile(filepath.Join(dir, "by-hand.db"), nil, 0o600))
	other.run("export", dir, "--keep", "1")
	o.run("export", dir, "--keep", "1", "--prefix", "/registry2")
	require.Contains(t, o.run("status"), "none noted", "that export does not have this cluster")
	want := namesIn(t, dir)
	var last exportReport
	for run := range 4 {
		if last = parse[exportReport](t, o.run("export", dir, "--keep", "2", "--gzip", "-o", "json")); run >= 2 {
			want = append(want, last.File)
		} else {
			require.NoError(t, os.WriteFile(filepath.Join(dir, "."+filepath.Base(last.File)+".partial-123"), nil, 0o600))
		}
	}
	require.ElementsMatch(t, want, namesIn(t, dir))
	o.exported("--at", last.Time.Add(-1000).Format(microseconds))
	require.Equal(t, last.Time, parse[statusReport](t, o.run("status", "-o", "json")).Data.LastExport)

	for _, prefix := range []string{"/registry", "/registry2"} {
		o.run("drop", "--prefix", prefix, "--yes", "--quiet-for=0s")
	}
	o.fails("no objects", "export", dir, "--keep", "1", "--gzip")
	require.ElementsMatch(t, want, namesIn(t, dir), "a run that fails deletes no good export")
	o.fails("at least 1", "export", dir, "--keep", "0")
	o.fails("name a directory", "export", want[0], "--keep", "1")
}

func TestTenantRmSuspendsAndDrops(t *testing.T) {
	h := newHost(t)
	h.put("ant", "/ant/a", "kept")
	h.fails("nothing was deleted", "tenant", "rm", "ant")
	require.Equal(t, "serving", h.settings()["ant"].State)
	put(t, h.store(), "/registry/pods/a/b", "")
	h.fails("is no tenant's", "tenant", "rm", "registry", "--yes")
	h.fails("there is no tenant", "tenant", "rm", "aunt", "--yes")

	slow := h.operator
	slow.beforeInput = func() { h.put("ant", "/ant/b", "written at the prompt") }
	require.Contains(t, slow.run("tenant", "rm", "ant"), "Dropped 2 objects")
	h.refuses("ant", "suspended")
	h.fails("has been dropped", "tenant", "rm", "ant", "--yes")
	h.run("restore", "--tenant", "ant", "--yes")
	h.refuses("ant", "suspended")

	// The name goes to somebody else while the command asks.
	for range 2 {
		slow.beforeInput = func() {
			h.run("tenant", "rm", "ant", "--yes")
			h.run("tenant", "add", "ant", "--yes")
			h.put("ant", "/ant/a", "the next tenant's")
		}
		_, _, err := slow.try("tenant", "rm", "ant")
		require.Error(t, err)
		require.Equal(t, map[string]string{"/ant/a": "the next tenant's"}, contentsOf(t, h.client("ant"), "/ant/"))
	}
}

func TestARoleThatCanOnlyReadStillExports(t *testing.T) {
	o, _ := newCluster(t)
	proxy := testkit.StartProxy(t)
	proxy.Inject(func(call faultproxy.Call) (fault faultproxy.Fault) {
		if call.Tag == "write" || call.Method == "BeginTransaction" || call.Method == "Commit" {
			fault.Refuse = status.Error(codes.PermissionDenied, "Caller is missing IAM permission spanner.databases.beginOrRollbackReadWriteTransaction on resource.")
		}
		return fault
	})
	dir := t.TempDir()
	_, notes, err := o.try("export", dir, "--keep", "1", "--spanner-endpoint", proxy.Host)
	require.NoError(t, err)
	require.Contains(t, notes, "`spannerstore status` will not show it")
	require.Len(t, namesIn(t, dir), 1)
}
