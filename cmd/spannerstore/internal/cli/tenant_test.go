package cli

import (
	"encoding/base64"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/usage"
	"github.com/spannerstore/spannerstore/spannertest"
)

// boundToItsKey is ciphertext that could not be read under another key.
const boundToItsKey = "k8s:enc:aesgcm:v1:key1:\x00\xff"

// host is an operator with a running replica.
type host struct {
	operator
	url       string
	authority *certs.Authority
}

func newHost(t *testing.T) host {
	h := host{operator: operator{t: t, database: spannertest.NewDatabase(t)}, authority: certs.NewAuthority()}
	h.url = serveTLS(t, h.authority, t.TempDir(), "--tenants", "--database="+h.database)
	return h
}

func (h host) client(name string) *clientv3.Client {
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{h.url}, TLS: h.authority.Config(name), Logger: zap.NewNop()})
	require.NoError(h.t, err)
	h.t.Cleanup(func() { _ = client.Close() })
	return client
}

func (h host) put(name, key, value string, options ...clientv3.OpOption) int64 {
	h.t.Helper()
	written, err := h.client(name).Put(h.t.Context(), key, value, options...)
	require.NoError(h.t, err)
	return written.Header.Revision
}

// asSource returns the flags with which an import reads the tenant team.
func (h host) asSource() []string {
	files, err := h.authority.Write(h.t.TempDir(), "team")
	require.NoError(h.t, err)
	return []string{"import", "--from-etcd=" + h.url, "--cacert=" + files.CA, "--cert=" + files.Cert, "--key=" + files.Key}
}

func contentsOf(t *testing.T, client *clientv3.Client, prefix string) map[string]string {
	t.Helper()
	found, err := client.Get(t.Context(), prefix, clientv3.WithPrefix())
	require.NoError(t, err)
	values := map[string]string{}
	for _, one := range found.Kvs {
		values[string(one.Key)] = string(one.Value)
	}
	return values
}

func restoredFrom(t *testing.T, path string) map[string]string {
	return contentsOf(t, etcdtest.Start(t, etcdtest.Restored(t, path, 0)).Client, "")
}

func TestTenantMovesInIsClonedAndMovesOut(t *testing.T) {
	h, etcd, dir := newHost(t), etcdtest.Start(t), t.TempDir()
	want := map[string]string{"/registry/secrets/default/token": boundToItsKey, "/registry/pods/default/web": podProtobuf(t, "web"), "/bootstrap/abc": "k3s"}
	for key, value := range want {
		etcd.Set(t, key, value)
	}
	h.fails("there is no tenant blue", "import", "--from-etcd", etcd.URL, "--tenant", "blue")
	h.run("tenant", "add", "blue", "--own-keys", "--quota", "8Gi")
	h.fails("import into it with --tenant", "import", "--from-etcd", etcd.URL, "--to", "/blue")
	for range 2 {
		h.run("import", "--from-etcd", etcd.URL, "--tenant", "blue")
	}
	require.Equal(t, want, contentsOf(t, h.client("blue"), ""))
	require.Contains(t, h.run("get", "pods", "web", "--tenant", "blue"), "nodeName: worker")
	for _, key := range []string{"/bootstrap/abc", "/blue//bootstrap/abc"} {
		require.Equal(t, "k3s", h.run("get", key, "-o", "raw", "--tenant", "blue"))
	}
	require.Regexp(t, `secrets +1`, h.run("status", "--tenant", "blue"))

	want["no slash"] = "too"
	then := h.put("blue", "no slash", "too")
	h.put("blue", "/registry/pods/default/later", "{}")
	require.Contains(t, h.run("tenant", "clone", "blue", "staging", "--exact", "--at", fmt.Sprint(then)), "--etcd-prefix=/registry,")
	require.Equal(t, want, contentsOf(t, h.client("staging"), ""))
	h.fails("has keys already", "tenant", "clone", "blue", "staging")
	h.fails("onto itself", "tenant", "clone", "blue", "blue")
	h.fails("has no keys to copy", "tenant", "clone", "bleu", "other")

	h.run("tenant", "add", "empty")
	h.run("export", "--each-tenant", dir)
	files, err := filepath.Glob(filepath.Join(dir, "*.db"))
	require.NoError(t, err)
	require.Equal(t, []string{filepath.Join(dir, "blue.db"), filepath.Join(dir, "staging.db")}, files)
	require.Equal(t, want, restoredFrom(t, files[1]))
	require.Equal(t, want, savedAndRestored(t, clientv3.Config{Endpoints: []string{h.url}, TLS: h.authority.Config("staging"), Logger: zap.NewNop()}))
	h.fails("the tenant has others, such as \"/blue//bootstrap/abc\"", "export", files[0], "--tenant", "blue", "--to", "/other")
	h.fails("binds it to its key", "export", files[0], "--tenant", "blue", "--prefix", "/registry", "--to", "/other")

	h.run("tenant", "set", "blue", "--state", "suspended")
	h.run("drop", "--tenant", "blue", "--yes", "--quiet-for", "1h")
	require.Regexp(t, `blue +dropped +own .*\nempty +serving +/empty/ .*\nstaging +serving +own .* 8.0 GiB`, h.run("tenant", "ls"))
	h.fails("has been dropped", "tenant", "clone", "staging", "blue")
	h.run("restore", "--tenant", "blue", "--all", "--at", fmt.Sprint(then), "--yes")
	require.Contains(t, h.run("get", "pods", "web", "--tenant", "blue"), "nodeName: worker")
	require.Regexp(t, `blue +suspended +own `, h.run("tenant", "ls"))
	h.run("drop", "--tenant", "blue", "--yes")
	h.run("tenant", "add", "blue", "--own-keys", "--yes")
	h.fails("given to somebody else", "tenant", "clone", "blue", "stolen", "--at", fmt.Sprint(then))
}

func TestTenantWithAPrefixIsRenamedOnTheWayInAndOut(t *testing.T) {
	h, etcd, path := newHost(t), etcdtest.Start(t), filepath.Join(t.TempDir(), "green.db")
	etcd.Set(t, "/registry/pods/default/web", "pod")
	h.run("tenant", "set", "green", "--write-quota", "500")
	h.run("import", etcd.Save(t), "--tenant", "green")
	require.Equal(t, map[string]string{"/green/pods/default/web": "pod"}, contentsOf(t, h.client("green"), "/green/"))
	h.run("export", path, "--tenant", "green", "--to", "/registry")
	require.Equal(t, map[string]string{"/registry/pods/default/web": "pod"}, restoredFrom(t, path))
	h.fails("is outside the tenant", "rm", "/other/pods/a", "--tenant", "green", "--yes")
	h.fails("whether they are own keys cannot change", "tenant", "add", "green", "--own-keys", "--write-quota", "500")

	// A copy keeps the original's prefix, and so its ciphertext.
	h.put("green", "/green/secrets/default/token", boundToItsKey)
	require.Contains(t, h.run("tenant", "clone", "green", "copy"), "--etcd-prefix=/green,")
	require.Equal(t, contentsOf(t, h.client("green"), "/green/"), contentsOf(t, h.client("copy"), ""))

	testkit.Eventually(t, "a replica has reported the usage", func() bool {
		listed := parse[tenantsReport](t, h.run("tenant", "ls", "-o", "json")).Tenants
		return listed[0].Usage != nil && listed[0].Usage.Objects == 2 && listed[0].Quota == usage.Quota{WritesPerSecond: 500}
	})
}

func TestInterruptedCloneIsResumedOrRemoved(t *testing.T) {
	h := newHost(t)
	h.put("green", "/green/a", "")
	for _, finish := range [][]string{{"import", "--abort", "--tenant", "copy"}, {"tenant", "clone", "green", "copy"}} {
		h.run("tenant", "add", "copy", "--own-keys")
		_, err := enginetest.Connect(t, h.database).Inspect("/copy/").Claim(t.Context(), engine.Importing, engine.Notes{CloneOf: "green", Checksum: "older"}, nil)
		require.NoError(t, err)
		h.fails("run `spannerstore tenant clone green copy` again", "tenant", "set", "copy", "--state", "serving")
		h.run(finish...)
	}
	require.Equal(t, map[string]string{"/green/a": ""}, contentsOf(t, h.client("copy"), ""))
}

func TestRestoreReadsEncryptedValuesOfOwnKeys(t *testing.T) {
	h, ctx := newHost(t), t.Context()
	config := etcdtest.WriteFile(t, fmt.Appendf(nil, `{"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": [
		{"resources": ["secrets"], "providers": [{"aesgcm": {"keys": [{"name": "key1", "secret": %q}]}}]}]}`, base64.StdEncoding.EncodeToString(make([]byte, 32))))
	apiserver, err := stored.LoadKeyring(ctx, config)
	require.NoError(t, err)
	const key, secret = "/registry/secrets/default/token", `{"apiVersion":"v1","kind":"Secret","metadata":{"name":"token","namespace":"default","uid":"1"},"type":"Opaque"}`
	resource := kubekeys.ResourceOf("secrets/default/token")
	sealed, err := apiserver.Seal(ctx, resource, key, stored.NewObject([]byte(secret)))
	require.NoError(t, err)

	h.run("tenant", "add", "blue", "--own-keys")
	h.put("blue", "/registry/namespaces/default", `{"kind":"Namespace","apiVersion":"v1","metadata":{"name":"default","uid":"0"}}`)
	then := h.put("blue", key, string(sealed))
	h.run("rm", "secrets", "token", "--tenant", "blue", "--yes")
	require.Contains(t, h.run("history", "--summary", "--tenant", "blue", "--since", fmt.Sprint(then)), "--tenant=blue")
	require.Contains(t, h.run("restore", "--at", fmt.Sprint(then), "-n", "default", "--tenant", "blue", "--"+encryptionFlag, config, "--diff", "--yes"), "type: Opaque")
	require.True(t, apiserver.Open(ctx, resource, key, []byte(contentsOf(t, h.client("blue"), key)[key])).Readable())
}

func TestImportNeedsCredentialsForOnlyItsPrefix(t *testing.T) {
	h, etcd, ctx := newHost(t), etcdtest.Start(t), t.Context()
	etcd.Set(t, "/team/pods/a", "pod")
	etcd.Set(t, "/team/events/a", "event", etcd.Expiring(t, time.Hour))
	etcd.Set(t, "/others/pods/a", "theirs")
	for _, step := range []func() (any, error){
		func() (any, error) { return etcd.UserAdd(ctx, "root", "root") },
		func() (any, error) { return etcd.UserGrantRole(ctx, "root", "root") },
		func() (any, error) { return etcd.UserAdd(ctx, "team", "pass:word") },
		func() (any, error) { return etcd.RoleAdd(ctx, "team") },
		func() (any, error) {
			return etcd.RoleGrantPermission(ctx, "team", "/team/", "/team0", clientv3.PermissionType(clientv3.PermRead))
		},
		func() (any, error) { return etcd.UserGrantRole(ctx, "team", "team") },
		func() (any, error) { return etcd.AuthEnable(ctx) },
	} {
		_, err := step()
		require.NoError(t, err)
	}
	h.fails("name those with --prefix", "import", "--from-etcd", etcd.URL, "--user", "team:pass:word")
	h.fails("authentication failed", "import", "--from-etcd", etcd.URL, "--user", "team", "--password", "wrong")
	h.fails("give both --user and a password", "import", "--from-etcd", etcd.URL, "--user", "team")
	t.Setenv(passwordVariable, "pass:word")
	h.run("import", "--from-etcd", etcd.URL, "--user", "team", "--prefix", "/team")
	t.Setenv(passwordVariable, "")

	// The source is now one tenant of our own endpoint.
	next := operator{t: t, database: spannertest.NewDatabase(t)}
	next.fails("name those with --prefix", h.asSource()...)
	next.run(append(h.asSource(), "--prefix", "/team")...)
	require.Equal(t, "pod", next.run("get", "/team/pods/a", "-o", "raw"))
	require.False(t, parse[keyReport](t, next.run("ls", "/team/events/", "-o", "json")).Expires.IsZero())
}

func TestFollowingOurOwnEndpointKeepsTTLs(t *testing.T) {
	h, next := newHost(t), operator{t: t, database: spannertest.NewDatabase(t)}
	h.put("team", "/team/pods/a", "pod")
	follower, ended := New(), make(chan error)
	follower.SetArgs(append(h.asSource(), "--prefix=/team", "--follow", "--database="+next.database))
	follower.SetOut(t.Output())
	follower.SetErr(t.Output())
	go func() { ended <- follower.ExecuteContext(t.Context()) }()
	has := func(key string) func() bool {
		return func() bool { _, _, err := next.try("get", key, "-o", "raw"); return err == nil }
	}
	testkit.Eventually(t, "the copy has been made", has("/team/pods/a"))
	h.put("team", "/team/events/a", "event", clientv3.WithLease(3600))
	testkit.Eventually(t, "the change has been mirrored", has("/team/events/a"))
	next.run(append(h.asSource(), "--prefix", "/team")...)
	require.NoError(t, <-ended)
	require.False(t, parse[keyReport](t, next.run("ls", "/team/events/", "-o", "json")).Expires.IsZero())
}

func TestTenantSettingsAsPeopleTypeThem(t *testing.T) {
	o := operator{t: t, database: spannertest.NewDatabase(t)}
	for _, typed := range []string{"8Gi", "8GiB", " 8 gib ", "8192Mi", "8589934592"} {
		require.EqualValues(t, 8<<30, parse[settingsReport](t, o.run("tenant", "add", " blue\n", "--quota", typed, "-o", "json")).Quota.Bytes, typed)
	}
	set := parse[settingsReport](t, o.run("tenant", "set", "blue", "--write-quota", "200/s", "--state", "Read-Only", "-o", "json"))
	require.Equal(t, settingsReport{Name: "blue", State: "read-only", Quota: usage.Quota{Bytes: 8 << 30, WritesPerSecond: 200}}, set)
	require.Regexp(t, `Quota: +none\nWrite quota: +default`, o.run("tenant", "set", "blue", "--quota", "None", "--write-quota", "default"))
	o.fails("did you mean blue?", "tenant", "set", "bleu", "--state", "suspended")
	_, warning, err := o.try("tenant", "set", "newcomer", "--state", "suspended")
	require.NoError(t, err)
	require.Contains(t, warning, "check the name")

	for message, args := range map[string][]string{
		"with its unit":          {"tenant", "set", "blue", "--quota", "8"},
		"no comma":               {"tenant", "set", "blue", "--quota", "1,5Gi"},
		"or none, or default":    {"tenant", "set", "blue", "--write-quota", "0"},
		"choose one of serving":  {"tenant", "set", "blue", "--state", "dropped"},
		"at least one of":        {"tenant", "set", "blue"},
		"with other settings":    {"tenant", "add", "blue"},
		`"/blue" cannot name`:    {"tenant", "add", "/blue"},
		`"" cannot name`:         {"drop", "--tenant", ""},
		"there is no tenant red": {"drop", "--tenant", "red"},
		`unknown command "lose"`: {"tenant", "lose", "blue"},
	} {
		o.fails(message, args...)
	}
}

func TestFrozenTenantCommandChangesNothingNewer(t *testing.T) {
	o := operator{t: t, database: spannertest.NewDatabase(t)}
	o.run("tenant", "add", "blue")
	frozen := enginetest.Connect(t, o.database).Inspect("/blue/")
	o.run("tenant", "set", "blue", "--state", "suspended")
	_, err := frozen.SetTenant(t.Context(), engine.Full, usage.Quota{Bytes: 1 << 20})
	require.ErrorContains(t, err, "nothing was written")
	require.Contains(t, o.run("tenant", "ls"), "suspended")
}
