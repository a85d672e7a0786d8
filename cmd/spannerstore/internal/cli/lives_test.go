package cli

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/usage"
)

func (h host) refuses(name, cause string) {
	h.t.Helper()
	_, err := h.client(name).Put(h.t.Context(), "/"+name+"/new", "")
	require.ErrorContains(h.t, err, cause)
	_, err = h.client(name).Get(h.t.Context(), "/"+name+"/", clientv3.WithPrefix())
	require.ErrorContains(h.t, err, cause)
}

func (o operator) settings() map[string]settingsReport {
	o.t.Helper()
	found := map[string]settingsReport{}
	for _, tenant := range parse[tenantsReport](o.t, o.run("tenant", "ls", "-o", "json")).Tenants {
		found[tenant.Name] = tenant.settingsReport
	}
	return found
}

func (o operator) exported(flags ...string) string {
	o.t.Helper()
	path := filepath.Join(o.t.TempDir(), "backup.db")
	o.run(append([]string{"export", path}, flags...)...)
	return path
}

func (o operator) dropTenant(name string) {
	o.t.Helper()
	o.run("drop", "--tenant", name, "--yes", "--quiet-for=0s")
}

func TestDroppedClusterStaysClosedUntilACommandOpensIt(t *testing.T) {
	h := newHost(t)
	h.put("ant", "/ant/secrets/a", "kept")
	backup := h.exported()
	h.dropTenant("ant")
	h.refuses("ant", "has been dropped")
	require.Contains(t, h.run("status"), "Dropped, and closed to clients: /ant/")
	h.fails("has been dropped", "drop", "--tenant", "ant", "--yes")
	h.fails("/ant/ has been dropped", "open", "--prefix", "/ant/secrets", "--yes")
	h.fails("/ant/ has been dropped", "import", backup, "--prefix", "/ant/secrets", "--yes")
	h.fails("has not been dropped", "open", "--prefix", "/atn", "--yes")

	openers := [][]string{{"open", "--tenant", "ant"}, {"tenant", "add", "ant"}, {"import", backup}, {"import", backup, "--tenant", "ant"}}
	for _, command := range openers {
		_, question, err := h.try(command...)
		require.ErrorContains(t, err, "answer y, or pass --yes")
		require.Contains(t, question, "ends the chance to undo")
		require.Contains(t, question, "[y/N] \n", "the error gets a line of its own")
	}
	h.run("restore", "--tenant", "ant", "--yes")
	require.Equal(t, map[string]string{"/ant/secrets/a": "kept"}, contentsOf(t, h.client("ant"), "/ant/"))
	h.fails("is not dropped", "restore", "--tenant", "ant", "--yes")

	h.input = "y\n"
	for _, command := range openers {
		h.dropTenant("ant")
		h.run(command...)
		h.put("ant", "/ant/new", "")
	}
}

func TestAbortedImportLeavesADroppedClusterClosed(t *testing.T) {
	h := newHost(t)
	h.put("ant", "/ant/a", "")
	h.dropTenant("ant")
	enginetest.Connect(t, h.database).Claim("/ant/", engine.Importing)
	h.run("import", "--abort")
	h.refuses("ant", "has been dropped")
	h.fails("cannot be undone", "restore", "--tenant", "ant", "--yes")
}

func TestSuspensionAndQuotaOutlastADropAndAnImport(t *testing.T) {
	h := newHost(t)
	h.put("ant", "/ant/a", "")
	backup := h.exported("--tenant", "ant")
	h.run("tenant", "set", "ant", "--state", "suspended", "--quota", "1Gi")
	h.input = "y\n"
	for _, command := range [][]string{{"import", backup, "--prefix", "/ant"}, {"import", backup, "--tenant", "ant"}, {"restore", "--tenant", "ant"}, {"open", "--tenant", "ant"}} {
		h.dropTenant("ant")
		h.run(command...)
		h.refuses("ant", "suspended")
		require.Equal(t, usage.Quota{Bytes: 1 << 30}, h.settings()["ant"].Quota, command)
	}
}

func TestKilledUndoOfADropServesNobodyAndCanBeFinished(t *testing.T) {
	h := newHost(t)
	h.put("bee", "/bee/a", "")
	h.run("tenant", "add", "ant")
	h.run("import", etcdtest.WriteSnapshot(t, etcdtest.Numbered("/registry/", engine.BatchWrites+1, 50)), "--tenant", "ant")
	whole, then := contentsOf(t, h.client("ant"), "/ant/"), h.put("bee", "/bee/b", "")
	h.dropTenant("ant")

	undo := []string{"restore", "--tenant", "ant", "--all", "--at", fmt.Sprint(then), "--yes"}
	ctx, kill := context.WithCancel(t.Context())
	defer kill()
	killed := New()
	killed.SetArgs(append(undo, "--database="+h.database))
	killed.SetOut(io.Discard)
	killed.SetErr(&onOutput{text: "writing:", run: kill})
	require.ErrorContains(t, killed.ExecuteContext(ctx), "run it again")

	h.refuses("ant", "the undoing of the drop of /ant/ is unfinished")
	require.Contains(t, h.fails("needs attention", "status"), "`spannerstore restore --tenant ant`")
	dir := t.TempDir()
	h.fails("would not be whole", "export", filepath.Join(dir, "all.db"))
	h.fails("these tenants were not exported: ant", "export", "--each-tenant", dir)
	h.run(undo...)
	require.Equal(t, whole, contentsOf(t, h.client("ant"), "/ant/"))
	h.run("status")
}

func TestDamagedRecordKeepsClientsAwayUntilItIsReplaced(t *testing.T) {
	h := newHost(t)
	h.run("tenant", "add", "ant", "--own-keys")
	h.put("ant", "/registry/a", "kept")
	h.put("bee", "/bee/a", "kept")
	for _, name := range []string{"ant", "bee"} {
		put(t, h.store(), table.RecordPrefix+"/"+name+"/", `{"state":"serving","tenant":tru`)
		h.refuses(name, "is damaged")
		require.Contains(t, h.fails("needs attention", "status"), "the record of /"+name+"/ is damaged")
		require.Equal(t, "damaged", h.settings()[name].State)
	}
	h.fails("would not be whole", "export", filepath.Join(t.TempDir(), "all.db"))
	h.fails("is damaged", "drop", "--tenant", "ant", "--yes")
	h.fails("is damaged", "tenant", "set", "ant", "--state", "serving")
	h.fails("pass --yes", "tenant", "add", "ant", "--own-keys")
	h.fails("has own keys", "open", "--tenant", "ant", "--yes")

	h.run("tenant", "add", "ant", "--own-keys", "--yes")
	h.run("open", "--prefix", "/bee", "--yes")
	require.Equal(t, map[string]string{"/registry/a": "kept"}, contentsOf(t, h.client("ant"), ""))
	require.Equal(t, map[string]string{"/bee/a": "kept"}, contentsOf(t, h.client("bee"), "/bee/"))
	h.run("status")
}

func TestUndoingADropReturnsEveryKey(t *testing.T) {
	h := newHost(t)
	h.run("tenant", "add", "k3s", "--own-keys")
	for _, key := range []string{
		"/registry/namespaces/default", "/registry/ipaddresses/10.0.0.1", "/registry/ranges/servicenodeports",
		"/registry/leases/kube-system/leader", "/bootstrap/authorities", "no slash",
	} {
		h.put("k3s", key, "{}")
	}
	h.put("k3s", "/registry/events/default/started", "{}", clientv3.WithLease(3600))
	h.put("green", "/green/namespaces/default", `{"kind":"Namespace","apiVersion":"v1","metadata":{"name":"default","uid":"1"}}`)
	h.run("tenant", "clone", "green", "copy")

	for _, name := range []string{"k3s", "copy"} {
		whole, then := contentsOf(t, h.client(name), ""), h.put("green", "/green/tick", "")
		// The first is what an operator who knows no better types.
		for _, flags := range [][]string{{"--all", "--at", fmt.Sprint(then)}, {}} {
			h.dropTenant(name)
			report := h.run(append([]string{"restore", "--tenant", name, "--yes"}, flags...)...)
			require.Contains(t, report, fmt.Sprintf("Revived %d,", len(whole)))
			require.Equal(t, whole, contentsOf(t, h.client(name), ""))
		}
	}
	require.False(t, parse[keyReport](t, h.run("ls", "/registry/events/", "--tenant", "k3s", "-o", "json")).Expires.IsZero())

	h.dropTenant("k3s")
	afterwards := fmt.Sprint(h.put("green", "/green/tick", ""))
	h.fails("had begun by that time", "restore", "--tenant", "k3s", "--all", "--at", afterwards, "--yes")
	h.fails("only the whole cluster", "restore", "--tenant", "k3s", "-n", "default", "--at", "1m", "--yes")
	h.fails("nothing was restored", "restore", "--tenant", "k3s")
	h.run("restore", "--tenant", "k3s", "--dry-run")
	h.refuses("k3s", "has been dropped")
}

func TestImportIntoAPartAffectsOnlyThatPart(t *testing.T) {
	o, server, whole := newTeams(t)
	const part, imported = "/team/a/configmaps/team1/", "/team/a/configmaps/team1/imported"
	snapshot := etcdtest.WriteSnapshot(t, []table.Row{{Key: imported, Value: []byte(`{"kind":"ConfigMap","apiVersion":"v1","metadata":{"name":"imported","namespace":"team1"}}`)}})
	const later = "/team/a/configmaps/team2/later"
	_, err := server.Engine.Cluster("/team/a/").Write(t.Context(), table.Write{Key: later, Value: []byte(`{"kind":"ConfigMap","apiVersion":"v1","metadata":{"name":"later","namespace":"team2"}}`)})
	require.NoError(t, err)

	_, question, err := o.try("import", snapshot, "--prefix", part)
	require.ErrorContains(t, err, "nothing was imported")
	require.Contains(t, question, "is a part of the cluster /team/a/")
	o.input = "y\n"
	o.run("import", snapshot, "--prefix", part)

	_, notes, err := o.try("restore", "--prefix", "/team/a", "--all", "--prune", "--at", whole)
	require.NoError(t, err)
	require.Contains(t, notes, "the keys under "+part+" are left as they are")
	require.Contains(t, keysIn(o.run("ls", "/")), imported)
	require.NotContains(t, keysIn(o.run("ls", "/")), later)
	o.fails("cannot go back", "restore", "--prefix", "/team/a", "cm", "-n", "team1", "--prune", "--at", whole)
}

func TestFrozenCloneWritesNothingForTheNamesNextHolder(t *testing.T) {
	testkit.QuietLogs(t)
	for delay := time.Duration(0); delay < 150*time.Millisecond; delay += 5 * time.Millisecond {
		testkit.InVirtualTime(t, func(t *testing.T) {
			w, frozen := newWorld(t, 0, "ant"), &sync.WaitGroup{}
			_, err := w.kv("ant").Put(t.Context(), &pb.PutRequest{Key: []byte("/ant/a"), Value: []byte("ant's")})
			require.NoError(t, err)
			w.freeze(delay, 3*time.Second, []string{"tenant", "clone", "ant", "bee", "--exact"}, frozen)
			// Which of these two has anything to do depends on how far the clone came.
			_, _ = w.run("import", "--abort")
			_, _ = w.run("drop", "--tenant", "bee", "--yes", "--quiet-for=0s")
			_, err = w.run("tenant", "add", "bee", "--own-keys", "--yes")
			require.NoError(t, err)
			frozen.Wait()
			require.Equal(t, observed{settingsReport{Name: "bee", State: "serving", OwnKeys: true}, []string{}}, w.observe()["bee"], delay)
		})
	}
}
