package etcdapi_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"k8s.io/apiserver/pkg/storage/etcd3"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/usage"
)

// These tests make the calls that each manager's source makes, on a real etcd and on the endpoint.

var withAdministrator = spannerstore.EtcdConfig{Tenants: true, AdminNames: []string{"root"}}

// startEtcdWithAuth returns a way to connect to an etcd that knows its users by their certificates.
func (c *cluster) startEtcdWithAuth() func(name string) *clientv3.Client {
	files, err := c.authority.Write(c.TempDir(), "root")
	require.NoError(c, err)
	etcd, ctx := etcdtest.Start(c, func(config *embed.Config) {
		config.ClientTLSInfo = transport.TLSInfo{CertFile: files.Cert, KeyFile: files.Key, TrustedCAFile: files.CA, ClientCertAuth: true}
	}), c.Context()
	succeeds(etcd.UserAddWithOptions(ctx, "root", "", &clientv3.UserAddOptions{NoPassword: true}))(c)
	succeeds(etcd.UserGrantRole(ctx, "root", "root"))(c)
	succeeds(etcd.AuthEnable(ctx))(c)
	return func(name string) *clientv3.Client {
		client, err := clientv3.New(clientv3.Config{Endpoints: []string{etcd.URL}, TLS: c.authority.Config(name), Logger: zap.NewNop()})
		require.NoError(c, err)
		c.Cleanup(func() { _ = client.Close() })
		return client
	}
}

func succeeds[Response any](response Response, err error) func(*cluster) Response {
	return func(c *cluster) Response {
		c.Helper()
		require.NoError(c, err)
		return response
	}
}

func fails[Response any](_ Response, err error) error { return err }

func (c *cluster) kamajiSetsUp(admin *clientv3.Client, name string) {
	ctx, prefix := c.Context(), "/"+name+"/"
	require.True(c, succeeds(admin.AuthStatus(ctx))(c).Enabled)
	require.ErrorIs(c, fails(admin.UserGet(ctx, name)), rpctypes.ErrUserNotFound)
	succeeds(admin.UserAddWithOptions(ctx, name, "unused", &clientv3.UserAddOptions{NoPassword: true}))(c)
	require.Empty(c, succeeds(admin.UserGet(ctx, name))(c).Roles)
	require.ErrorIs(c, fails(admin.RoleGet(ctx, name)), rpctypes.ErrRoleNotFound)
	succeeds(admin.RoleAdd(ctx, name))(c)
	succeeds(admin.RoleGrantPermission(ctx, name, prefix, clientv3.GetPrefixRangeEnd(prefix), clientv3.PermissionType(clientv3.PermReadWrite)))(c)
	succeeds(admin.UserGrantRole(ctx, name, name))(c)
}

func (c *cluster) runKamaji(connect func(name string) *clientv3.Client) {
	const name, key = "0b5e9c1a-7d52-4f3e-9a41-2c6f8d0e1b77", "/0b5e9c1a-7d52-4f3e-9a41-2c6f8d0e1b77/pods/default/web"
	ctx, admin, apiserver, prefix := c.Context(), connect("root"), connect(name), "/"+name+"/"
	c.kamajiSetsUp(admin, name)
	c.kamajiSetsUp(admin, "other")
	c.put(connect("other"), "/other/pods/default/web", "")
	c.put(apiserver, key, "pod")
	require.ErrorContains(c, fails(apiserver.Get(ctx, "/other/pods/default/web")), "permission denied")
	require.ErrorIs(c, fails(apiserver.RoleDelete(ctx, "other")), rpctypes.ErrPermissionDenied)

	// Each later reconciliation looks first.
	require.Equal(c, prefix, string(succeeds(admin.RoleGet(ctx, name))(c).Perm[0].Key))
	require.Equal(c, []string{name}, succeeds(admin.UserGet(ctx, name))(c).Roles)
	require.ErrorIs(c, fails(admin.RoleAdd(ctx, name)), rpctypes.ErrRoleAlreadyExist)
	require.ErrorIs(c, fails(admin.UserAddWithOptions(ctx, name, "", &clientv3.UserAddOptions{NoPassword: true})), rpctypes.ErrUserAlreadyExist)
	require.Subset(c, succeeds(admin.UserList(ctx))(c).Users, []string{name, "other"})

	// A migration reads one store's keys, and puts them into another before that has the user.
	for _, found := range succeeds(admin.Get(ctx, prefix, clientv3.WithPrefix()))(c).Kvs {
		c.put(admin, "/moved/"+string(found.Key[len(prefix):]), string(found.Value))
	}
	c.kamajiSetsUp(admin, "moved")
	require.Len(c, succeeds(connect("moved").Get(ctx, "/moved/pods/default/web"))(c).Kvs, 1)

	succeeds(admin.RoleDelete(ctx, name))(c)
	require.ErrorIs(c, fails(apiserver.Put(ctx, key, "")), rpctypes.ErrPermissionDenied)
	require.ErrorIs(c, fails(admin.RoleGet(ctx, name)), rpctypes.ErrRoleNotFound)
	require.EqualValues(c, 1, succeeds(admin.Delete(ctx, prefix, clientv3.WithPrefix()))(c).Deleted)
	succeeds(admin.UserDelete(ctx, name))(c)
	require.ErrorIs(c, fails(admin.UserGet(ctx, name)), rpctypes.ErrUserNotFound)
	require.ErrorIs(c, fails(apiserver.Put(ctx, key, "")), rpctypes.ErrPermissionDenied)
	require.NotContains(c, succeeds(admin.RoleList(ctx))(c).Roles, name)

	// Deleting a user deletes no key.
	succeeds(admin.UserDelete(ctx, "other"))(c)
	require.Len(c, succeeds(admin.Get(ctx, "/other/pods/default/web"))(c).Kvs, 1)
	c.kamajiSetsUp(admin, name)
	c.put(apiserver, key, "next life")
}

func TestKamaji(t *testing.T) {
	testkit.QuietLogs(t)
	t.Run("etcd", func(t *testing.T) {
		c := newCluster(t, fakespanner.Config{})
		c.runKamaji(c.startEtcdWithAuth())
	})
	t.Run("endpoint", func(t *testing.T) {
		simulate(t, func(c *cluster) {
			a, b := c.start(withAdministrator), c.start(withAdministrator)
			c.runKamaji(func(name string) *clientv3.Client { return c.client(name, a, b) })
		})
	})
}

func TestAuthNeitherLiftsASuspensionNorWidensARole(t *testing.T) {
	simulate(t, func(c *cluster) {
		r, ctx := c.start(withAdministrator), c.Context()
		admin, blue := c.client("root", r), c.client("blue", r)
		c.kamajiSetsUp(admin, "blue")
		require.ErrorContains(c, fails(admin.RoleAdd(ctx, "green")), "has the name of its user")
		require.ErrorContains(c, fails(admin.RoleGrantPermission(ctx, "blue", "/", "0", clientv3.PermissionType(clientv3.PermReadWrite))), "a tenant's own")

		quota := usage.Quota{Bytes: 1 << 20}
		c.setBlue(engine.Suspended, quota)
		for name, attempt := range map[string]func(){
			"granted again": func() {},
			"role deleted":  func() { succeeds(admin.RoleDelete(ctx, "blue"))(c) },
			"user deleted": func() {
				succeeds(admin.UserDelete(ctx, "blue"))(c)
				c.kamajiSetsUp(admin, "blue")
			},
		} {
			attempt()
			succeeds(admin.UserGrantRole(ctx, "blue", "blue"))(c)
			for _, client := range []*clientv3.Client{blue, admin} {
				require.ErrorContains(c, fails(client.Put(ctx, "/blue/a", "")), "suspended", name)
			}
			require.Equal(c, quota, c.command().Inspect("/blue/").Record().Quota, name)
		}

		// Nor does an operator grant a role.
		succeeds(admin.RoleDelete(ctx, "blue"))(c)
		c.setBlue(engine.Full, quota)
		require.ErrorIs(c, fails(blue.Put(ctx, "/blue/a", "")), rpctypes.ErrPermissionDenied)
	})
}

func TestManagerReusesOnlyANameThatItRemoved(t *testing.T) {
	simulate(t, func(c *cluster) {
		r, ctx := c.start(withAdministrator), c.Context()
		admin, blue := c.client("root", r), c.client("blue", r)
		c.kamajiSetsUp(admin, "blue")
		secret := c.put(blue, "/blue/secret", "")
		succeeds(admin.Delete(ctx, "/blue/", clientv3.WithPrefix()))(c)
		succeeds(admin.UserDelete(ctx, "blue"))(c)
		c.put(admin, "/blue/moved-in", "")
		c.kamajiSetsUp(admin, "blue")
		require.ErrorIs(c, fails(blue.Get(ctx, "/blue/secret", clientv3.WithRev(secret))), rpctypes.ErrCompacted)

		c.drop("/blue/")
		require.ErrorContains(c, fails(admin.UserAddWithOptions(ctx, "blue", "", &clientv3.UserAddOptions{NoPassword: true})), "has been dropped")
		require.ErrorContains(c, fails(admin.Put(ctx, "/blue/a", "")), "has been dropped")
	})
}

func TestUserAddRefusesAnAdministratorsName(t *testing.T) {
	simulate(t, func(c *cluster) {
		admin := c.client("root", c.start(withAdministrator))
		require.ErrorContains(c, fails(admin.UserAddWithOptions(c.Context(), "root", "", &clientv3.UserAddOptions{NoPassword: true})), "an administrator's name")
		require.Empty(c, succeeds(admin.UserList(c.Context()))(c).Users)
	})
}

func TestCancelledUserDeleteCanBeMadeAgain(t *testing.T) {
	simulate(t, func(c *cluster) {
		admin, cut := c.client("root", c.start(withAdministrator)), 0
		for limit := time.Duration(0); limit < 200*ms; limit += 4 * ms {
			name := fmt.Sprint("tenant-", limit)
			c.kamajiSetsUp(admin, name)
			ctx, cancel := context.WithTimeout(c.Context(), limit)
			_, err := admin.UserDelete(ctx, name)
			cancel()
			time.Sleep(100 * ms)
			if err != nil && fails(admin.UserGet(c.Context(), name)) == nil {
				cut++
				succeeds(admin.UserDelete(c.Context(), name))(c)
			}
			require.Equal(c, engine.Dropped, c.command().Inspect("/"+name+"/").Record().State, limit)
		}
		require.Greater(c, cut, 5)
	})
}

// transcript notes answers without their revisions.
type transcript struct {
	*cluster
	client *clientv3.Client
	lines  []string
}

func (t *transcript) note(what ...any) { t.lines = append(t.lines, fmt.Sprintln(what...)) }

func (t *transcript) get(key string, options ...clientv3.OpOption) *clientv3.GetResponse {
	found := succeeds(t.client.Get(t.Context(), key, options...))(t.cluster)
	t.note(found.Count, found.More)
	for _, one := range found.Kvs {
		t.note(string(one.Key), string(one.Value))
	}
	return found
}

// ifUnchanged is how all of them create, with revision zero, and update and delete.
func (t *transcript) ifUnchanged(rev int64, op clientv3.Op) int64 {
	key := string(op.KeyBytes())
	txn := t.client.Txn(t.Context()).If(clientv3.Compare(clientv3.ModRevision(key), "=", rev)).Then(op)
	if rev != 0 {
		txn = txn.Else(clientv3.OpGet(key))
	}
	response := succeeds(txn.Commit())(t.cluster)
	t.note(response.Succeeded, len(response.Responses))
	return response.Header.Revision
}

func (t *transcript) follow(w clientv3.WatchChan, count int) {
	for _, event := range t.events(w, count) {
		t.note(event.Type, string(event.Kv.Key), string(event.Kv.Value), string(event.PrevKv.GetValue()), event.IsCreate())
	}
}

func (t *transcript) watch(prefix string) clientv3.WatchChan {
	return t.client.Watch(t.Context(), prefix, clientv3.WithPrefix(), clientv3.WithPrevKV())
}

func (t *transcript) apiserver(prefix string) {
	t.get(prefix + "/health")
	w, pod := t.watch(prefix+"/pods/"), prefix+"/pods/default/web"
	created := t.ifUnchanged(0, clientv3.OpPut(pod, "new"))
	t.ifUnchanged(created, clientv3.OpPut(pod, "scheduled"))
	t.ifUnchanged(created, clientv3.OpDelete(pod))
	t.get(prefix+"/pods/", clientv3.WithPrefix(), clientv3.WithLimit(500), clientv3.WithRev(created))
	t.follow(w, 2)
	version, _, _, err := etcd3.Compact(t.Context(), t.client, 0, 0)
	t.note(version, err)
}

func (t *transcript) k3s() {
	const key = "/bootstrap/3f1c0a9be2d4"
	t.get("/bootstrap", clientv3.WithPrefix(), clientv3.WithRev(0))
	// An empty value locks the key until the first server has its certificates.
	t.ifUnchanged(0, clientv3.OpPut(key, ""))
	t.ifUnchanged(0, clientv3.OpPut(key, ""))
	locked := t.get(key).Kvs[0].ModRevision
	t.ifUnchanged(locked, clientv3.OpPut(key, "encrypted certificates"))
	t.ifUnchanged(locked, clientv3.OpDelete(key))
	t.apiserver("/registry")
	t.ifUnchanged(t.get("/bootstrap", clientv3.WithPrefix()).Kvs[0].ModRevision, clientv3.OpDelete(key))
}

func (t *transcript) vcluster() {
	const mappings = "/vcluster/mappings/"
	w := t.watch(mappings)
	for _, name := range []string{"a", "b", "c"} {
		t.get(mappings + name)
		t.ifUnchanged(0, clientv3.OpPut(mappings+name, name))
	}
	t.get(mappings, clientv3.WithPrefix(), clientv3.WithLimit(2))
	t.get(mappings+"b", clientv3.WithRange(clientv3.GetPrefixRangeEnd(mappings)), clientv3.WithLimit(2))
	for range 2 {
		deleted := succeeds(t.client.Txn(t.Context()).Then(clientv3.OpGet(mappings+"a"), clientv3.OpDelete(mappings+"a")).Commit())(t.cluster)
		t.note(deleted.Responses[0].GetResponseRange().Count, deleted.Responses[1].GetResponseDeleteRange().Deleted)
	}
	t.follow(w, 4)
	t.apiserver("/registry")
	t.note(succeeds(t.client.Delete(t.Context(), mappings, clientv3.WithPrefix()))(t.cluster).Deleted)
	t.get("/", clientv3.WithPrefix(), clientv3.WithLimit(1000))
}

func (t *transcript) hyperShift() {
	t.apiserver("/kubernetes.io")
	t.get("/openshift.io/routes/", clientv3.WithPrefix())
}

func TestManagersWithFixedPrefixes(t *testing.T) {
	testkit.QuietLogs(t)
	for name, run := range map[string]func(*transcript){"k3s": (*transcript).k3s, "vcluster": (*transcript).vcluster, "HyperShift": (*transcript).hyperShift} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, fakespanner.Config{Partitions: 1})
			etcd, r := &transcript{cluster: c, client: etcdtest.Start(t).Client}, c.start(withTenants)
			run(etcd)
			// The second finds nothing of the first.
			for _, tenant := range []string{"blue", "green"} {
				c.addTenant(tenant, engine.Settings{OwnKeys: true})
				ours := &transcript{cluster: c, client: c.client(tenant, r)}
				run(ours)
				require.Equal(t, etcd.lines, ours.lines)
			}
		})
	}
}
