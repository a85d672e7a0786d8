package cli

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/usage"
	"github.com/spannerstore/spannerstore/spannertest"
)

// newMixedHost has a tenant of every kind.
func newMixedHost(t *testing.T) host {
	h := newHost(t)
	h.put("ant", "/ant/secrets/default/a", "ant's")
	h.run("tenant", "set", "ant", "--state", "suspended", "--write-quota", "50")
	h.run("tenant", "add", "bee", "--own-keys", "--quota", "1Gi")
	h.put("bee", "/registry/secrets/default/b", boundToItsKey)
	h.put("bee", "no slash", "bee's")
	h.put("cat", "/cat/secrets/default/c", "cat's")
	h.run("tenant", "add", "empty", "--own-keys", "--state", "read-only")
	h.put("gone", "/gone/a", "")
	h.dropTenant("gone")
	return h
}

var beesKeys = map[string]string{"/registry/secrets/default/b": boundToItsKey, "no slash": "bee's"}

func TestSourceWithSeveralClustersNeedsOneToBeChosen(t *testing.T) {
	h := newMixedHost(t)
	all := h.exported()
	h.run("tenant", "add", "staging", "--own-keys")
	h.run("tenant", "add", "plain")
	h.fails("several clusters: /ant/, /bee/, /cat/", "import", all, "--tenant", "staging")
	h.fails("several clusters", "import", all, "--tenant", "staging", "--prefix", "/")
	h.fails("would leave out 4 keys", "import", all, "--tenant", "plain")
	h.fails("has own keys in the source", "import", all, "--tenant", "plain", "--prefix", "/bee")

	// An etcd that clusters share, and an export of an earlier release, have only their keys to go by.
	shared := etcdtest.Start(t)
	shared.Set(t, "/one/namespaces/default", "")
	shared.Set(t, "/one/configmaps/namespaces/default", "")
	shared.Set(t, "/two/registry/namespaces/kube-system", "")
	h.fails("several clusters: /one/, /two/registry/;", "import", shared.Save(t), "--tenant", "staging")
	h.fails("several clusters", "import", shared.Save(t), "--tenant", "plain", "--prefix", "/")
	h.fails("several clusters", "import", shared.Save(t), "--prefix", "/", "--to", "/anyone")
	h.fails("several clusters", "import", "--from-etcd", shared.URL, "--tenant", "staging", "--follow")
	h.fails("several clusters: /a/, /b/;", "import", etcdtest.WriteSnapshot(t, []table.Row{{Key: "/a/key"}, {Key: "/b/key"}}), "--tenant", "staging")
	h.fails("the tenant /a/, with own keys", "import", etcdtest.WriteSnapshot(t, []table.Row{{Key: "/a//registry/key"}}), "--tenant", "staging")
	require.Empty(t, contentsOf(t, h.client("staging"), ""))

	h.run("import", all, "--tenant", "staging", "--prefix", "/bee")
	require.Equal(t, beesKeys, contentsOf(t, h.client("staging"), ""))
	h.run("import", all, "--tenant", "plain", "--prefix", "/ant")
	require.Equal(t, map[string]string{"/plain/secrets/default/a": "ant's"}, contentsOf(t, h.client("plain"), "/plain/"))
}

func TestExportBringsBackEveryTenantsSettings(t *testing.T) {
	h, each := newMixedHost(t), t.TempDir()
	want, all := h.settings(), h.exported()
	require.Len(t, restoredFrom(t, all), 4, "etcd finds the keys, and nothing else")
	requireTenantsWhole := func(next host) {
		next.refuses("ant", "suspended")
		require.Equal(t, beesKeys, contentsOf(t, next.client("bee"), ""))
		for _, name := range []string{"ant", "bee", "cat"} {
			require.Equal(t, want[name], next.settings()[name])
		}
	}

	whole := newHost(t)
	for range 2 {
		whole.run("import", all)
	}
	requireTenantsWhole(whole)
	require.Equal(t, want, whole.settings())
	whole.refuses("gone", "has been dropped")
	whole.run("export", "--each-tenant", each)

	byName, byPrefix, byFile := newHost(t), newHost(t), newHost(t)
	byFile.run("tenant", "add", "ant")
	for _, name := range []string{"ant", "bee", "cat"} {
		byName.run("import", all, "--tenant", name)
		byPrefix.run("import", all, "--prefix", name)
		byFile.run("import", filepath.Join(each, name+".db"), "--tenant", name)
	}
	for _, next := range []host{byName, byPrefix, byFile} {
		requireTenantsWhole(next)
		require.Len(t, next.settings(), 3)
	}
}

func TestImportKeepsTheSettingsThatWereChosenHere(t *testing.T) {
	all, h := newMixedHost(t).exported(), newHost(t)
	h.run("tenant", "add", "bee")
	h.fails("has own keys in the source", "import", all)
	h.run("tenant", "add", "bee", "--own-keys", "--quota", "2Gi", "--state", "read-only")
	_, notes, err := h.try("import", all)
	require.NoError(t, err)
	require.Contains(t, notes, "differ from the file's: bee.")
	require.Equal(t, settingsReport{Name: "bee", State: "read-only", OwnKeys: true, Quota: usage.Quota{Bytes: 2 << 30}}, h.settings()["bee"])
}

func TestExportWithoutSettingsSaysSoAndLosesNoTenant(t *testing.T) {
	h, each := newHost(t), t.TempDir()
	_, notes, err := h.try("import", etcdtest.WriteSnapshot(t, []table.Row{{Key: "/ant/a"}, {Key: "/bee//registry/b"}, {Key: "/loose"}}))
	require.NoError(t, err)
	require.Contains(t, notes, "lacks the tenants' own keys, states and quotas")
	h.fails("has own keys", "tenant", "add", "bee")
	h.fails("has own keys", "tenant", "set", "bee", "--state", "suspended")
	h.run("tenant", "add", "bee", "--own-keys")

	h.fails("no file has /loose", "export", "--each-tenant", each)
	files, err := os.ReadDir(each)
	require.NoError(t, err)
	require.Len(t, files, 3)
	h.fails("did not finish", "verify", each)
}

func TestSnapshotOfARestoredEtcdBringsNoOldSettings(t *testing.T) {
	etcd, h := etcdtest.Start(t, etcdtest.Restored(t, newMixedHost(t).exported(), 0)), newHost(t)
	etcd.Set(t, "/ant/later", "")
	_, notes, err := h.try("import", etcd.Save(t))
	require.NoError(t, err)
	require.NotContains(t, notes, "Note")
	require.Empty(t, h.settings())
}

func TestImportRefusesASourceThatIsInUse(t *testing.T) {
	etcd, o := etcdtest.Start(t), operator{t: t, database: spannertest.NewDatabase(t)}
	etcd.Set(t, "/registry/a", "")
	writtenAt := func(phase string, flags ...string) error {
		cmd := New()
		cmd.SetArgs(append([]string{"import", "--from-etcd", etcd.URL, "--database=" + o.database}, flags...))
		cmd.SetOut(&strings.Builder{})
		cmd.SetErr(&onOutput{text: phase, run: func() { etcd.Set(t, "/registry/"+phase, "") }})
		return cmd.ExecuteContext(context.WithoutCancel(t.Context()))
	}
	require.ErrorContains(t, writtenAt("checking"), "add --rehearsal")
	require.Empty(t, keysIn(o.run("ls", "/")))

	// An apiserver that is idle writes only every ten seconds.
	etcd.Set(t, "/registry/masterleases/10.0.0.1", "", etcd.Expiring(t, time.Hour))
	o.fails("an apiserver has the key", "import", "--from-etcd", etcd.URL)
	_, err := etcd.Delete(t.Context(), "/registry/masterleases/10.0.0.1")
	require.NoError(t, err)

	require.ErrorContains(t, writtenAt("writing"), "run it again with --restart")
	o.fails("needs attention", "status")
	o.run("import", "--from-etcd", etcd.URL, "--restart")
	require.Equal(t, []string{"/registry/a", "/registry/checking", "/registry/writing"}, keysIn(o.run("ls", "/")))
}

func TestPartOfAClusterGoesToItsPlaceInATenant(t *testing.T) {
	h, etcd := newHost(t), etcdtest.Start(t)
	for _, key := range []string{"/registry/events/default/a", "/old/namespaces/default", "/old/secrets/default/b"} {
		etcd.Set(t, key, "part")
	}
	snapshot := etcd.Save(t)
	h.run("tenant", "add", "empty")
	h.run("import", snapshot, "--tenant", "empty", "--prefix", "/old/secrets")
	require.Equal(t, map[string]string{"/empty/secrets/default/b": "part"}, contentsOf(t, h.client("empty"), "/empty/"))

	h.run("tenant", "add", "own", "--own-keys")
	for name, served := range map[string]string{"own": "/registry/", "short": "/short/", "long": "/long/registry/"} {
		h.put(name, served+"namespaces/default", "kept")
		command := []string{"import", snapshot, "--tenant", name, "--prefix", "/registry/events"}
		h.fails("nothing was imported", command...)
		for range 2 {
			h.run(append(command, "--yes")...)
		}
		require.Equal(t, map[string]string{served + "namespaces/default": "kept", served + "events/default/a": "part"}, contentsOf(t, h.client(name), served))
	}

	h.fails("already has other data", "import", snapshot, "--tenant", "own", "--prefix", "/old", "--yes")

	enginetest.Connect(t, h.database).Claim("/own//registry/pods/", engine.Importing)
	h.put("own", "/registry/secrets/default/a", "the rest is served")
	require.Contains(t, h.fails("needs attention", "status"), "`spannerstore import --abort --tenant own`")
	h.run("import", "--abort", "--tenant", "own")
	h.run("status")
}

func TestExportReachesNoEarlierLife(t *testing.T) {
	h := newHost(t)
	then := fmt.Sprint(h.put("ant", "/ant/secret", "the last holder's"))
	h.dropTenant("ant")
	h.exported("--tenant", "ant", "--at", then)
	h.run("tenant", "add", "ant", "--yes")
	h.fails("given to somebody else", "export", filepath.Join(t.TempDir(), "ant.db"), "--tenant", "ant", "--at", then)
}
