package cli

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/verify"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/spannertest"
)

// smallCluster has a Secret that is bound to its key. digit makes the UID that tells it from other clusters.
func smallCluster(t *testing.T, digit, keys string) map[string]string {
	keyring, err := stored.LoadKeyring(t.Context(), keys)
	require.NoError(t, err)
	const secretKey = "/registry/secrets/shop/login"
	secret, err := keyring.Seal(t.Context(), stored.Secrets, secretKey, storedtest.New("v1 Secret", "login", "2").Set(`{data: {password: b2xk}}`).Stored())
	require.NoError(t, err)
	return map[string]string{
		"/registry/namespaces/kube-system": string(storedtest.New("v1 Namespace", "kube-system", digit).Value()),
		"/registry/deployments/shop/web":   string(storedtest.New("apps/v1 Deployment", "web", "3").By("installer", `{spec: {replicas: 1}}`).Value()),
		settingsKey:                        string(configMap("settings").Value()),
		secretKey:                          string(secret),
		"/registry/apiextensions.k8s.io/customresourcedefinitions/shelves.example.com": shelfDefinition,
		"/registry/example.com/shelves/top":                                            widgetJSON,
		"/registry/health":                                                             "true",
	}
}

func snapshotOf(t *testing.T, values map[string]string) string {
	etcd := etcdtest.Start(t)
	etcd.Set(t, settingsKey, "an older version")
	for key, value := range values {
		etcd.Set(t, key, value)
	}
	return etcd.Save(t)
}

func packed(t *testing.T, path string) string {
	plain, err := os.ReadFile(path)
	require.NoError(t, err)
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	_, err = writer.Write(plain)
	require.NoError(t, errors.Join(err, writer.Close()))
	return etcdtest.WriteFile(t, packed.Bytes())
}

func TestFilesAreReadWithNoDatabase(t *testing.T) {
	keys := storedtest.WriteKeys(t.TempDir(), "aesgcm", "secrets", "one")
	snapshot := snapshotOf(t, smallCluster(t, "a", keys))
	o := operator{t: t, database: spannertest.NewDatabase(t)}
	for _, name := range []string{"blue", "red"} {
		o.run("tenant", "add", name, "--own-keys")
		o.run("import", snapshot, "--tenant", name)
	}
	all := o.exported()
	t.Setenv(databaseVariable, "")
	nowhere := operator{t: t}
	for _, from := range [][]string{{snapshot}, {packed(t, snapshot)}, {o.exported("--tenant", "blue")}, {o.exported("--prefix", "/blue")}, {all, "--tenant", "blue"}} {
		run := func(args ...string) string { return nowhere.run(append(append(args, "--from"), from...)...) }
		require.Equal(t, "customresourcedefinitions.apiextensions.k8s.io configmaps deployments shelves.example.com health namespaces secrets", strings.Join(strings.Fields(run("ls")), " "))
		require.NotContains(t, run("ls", "cm"), "1970")
		require.Contains(t, run("get", "cm", "settings", "-n", "shop"), "colour: blue")
		require.Contains(t, run("get", settingsKey), "colour: blue")
		require.Equal(t, widgetJSON, run("get", "shelf", "top", "-o", "raw"))
		require.Contains(t, run("get", "secrets", "-A", "--"+encryptionFlag, keys), "password: b2xk")
		require.Contains(t, run("get", "/registry/secrets/shop/login", "--"+encryptionFlag, keys), "password: b2xk")
	}
	require.Contains(t, o.run("get", "secret", "login", "-n", "shop", "--tenant", "red", "--"+encryptionFlag, keys), "password: b2xk")
	nowhere.fails("needs --encryption-provider-config", "get", "secret", "login", "-n", "shop", "--from", snapshot)
	nowhere.fails("the file has no object at", "get", "cm", "absent", "--from", snapshot)
	nowhere.fails("several clusters: /blue//registry/, /red//registry/", "ls", "--from", all)
	nowhere.fails("no such cluster, but has", "ls", "--from", all, "--tenant", "green")
	nowhere.fails("no such cluster, but has /registry/", "ls", "--from", snapshot, "--prefix", "/other")
	nowhere.fails("name is empty", "ls", "--from=")
}

func TestRestoreFromAFileMakesTheSamePlan(t *testing.T) {
	keys := storedtest.WriteKeys(t.TempDir(), "aesgcm", "secrets", "one")
	values := smallCluster(t, "a", keys)
	snapshot := snapshotOf(t, values)
	o := operator{t: t, database: spannertest.NewDatabase(t)}
	o.fails("`spannerstore import` loads a whole one", "restore", "--from", snapshot, "--all", "--yes")
	o.run("import", snapshot)
	store := o.store()
	at := fmt.Sprint(putObject(t, store, "configmaps/other/bystander", configMap("bystander")))
	export, partial := o.exported(), o.exported("--prefix", "/registry/configmaps")
	put(t, store, settingsKey, string(configMap("settings").By("kubectl", `{data: {colour: red}}`).Value()))
	putObject(t, store, "configmaps/shop/newer", configMap("newer"))
	deleteKey(t, store, "/registry/secrets/shop/login")
	deleteKey(t, store, "/registry/example.com/shelves/top")

	flags := []string{"--all", "--prune", "--diff", "--dry-run", "--" + encryptionFlag, keys}
	plan := o.run(append([]string{"restore", "--at", at}, flags...)...)
	require.Contains(t, plan, "delete  /registry/configmaps/shop/newer")
	require.Equal(t, plan, o.run(append([]string{"restore", "--from", packed(t, export)}, flags...)...))
	require.Contains(t, o.run("restore", "--from", snapshot, "shelf", "top", "--dry-run"), "revive")
	o.fails("--prune would delete all that the file lacks", "restore", "--from", partial, "--all", "--prune", "--yes")
	o.fails("is in neither the file nor the cluster", "restore", "--from", export, "cm", "typo", "--yes")

	foreign := snapshotOf(t, smallCluster(t, "b", keys))
	o.fails("another cluster than this one", "restore", "--from", foreign, "-n", "shop", "--yes")
	require.Contains(t, o.run("restore", "--from", foreign, "secret", "login", "-n", "shop", "--force", "--yes"), "comes from another cluster")

	for _, want := range []string{"Revived 1, reverted 1", "skip"} {
		require.Contains(t, o.run("restore", "--from", snapshot, "-n", "shop", "--yes", "--"+encryptionFlag, keys), want)
	}
	require.Equal(t, values[settingsKey], o.run("get", settingsKey, "-o", "raw"))
	require.Contains(t, o.run("get", "secret", "login", "-n", "shop", "--"+encryptionFlag, keys), "password: b2xk")
	o.run("drop", "--prefix", "/registry", "--yes", "--quiet-for=0s")
	o.fails("only `spannerstore import` can load a file here", "restore", "--from", export, "--all", "--yes")
}

func TestOneTenantsExportIsNotRestoredIntoAnother(t *testing.T) {
	o := operator{t: t, database: spannertest.NewDatabase(t)}
	snapshot := snapshotOf(t, smallCluster(t, "a", storedtest.WriteKeys(t.TempDir(), "aesgcm", "secrets", "one")))
	for _, name := range []string{"blue", "clone"} {
		o.run("tenant", "add", name, "--own-keys")
		o.run("import", snapshot, "--tenant", name)
	}
	all, blue := o.exported(), o.exported("--tenant", "blue")
	deleteKey(t, o.store(), "/clone/"+settingsKey)
	o.fails("(exported from /blue//registry/), which is another cluster", "restore", "--from", blue, "--tenant", "clone", "--all", "--yes")
	for _, from := range []string{all, snapshot} {
		require.Equal(t, []string{"/clone/" + settingsKey}, keysIn(o.run("restore", "--from", from, "--tenant", "clone", "--all", "--prune", "--dry-run")))
	}
}

func TestVerify(t *testing.T) {
	keys := storedtest.WriteKeys(t.TempDir(), "aesgcm", "secrets", "one")
	values := smallCluster(t, "a", keys)
	snapshot := snapshotOf(t, values)
	o, nowhere := operator{t: t, database: spannertest.NewDatabase(t)}, operator{t: t}
	o.run("import", snapshot)
	export := o.exported()
	ranOn := put(t, o.store(), "/registry/later", "").Revision
	for _, file := range []string{snapshot, export} {
		r := parse[verifyReport](t, nowhere.run("verify", file, "-o", "json", "--"+encryptionFlag, keys))
		require.Equal(t, file == export, r.Export)
		require.WithinDuration(t, time.Now(), r.Time, time.Hour)
		require.Equal(t, []*verify.Key{{Name: "aesgcm:v1:one", Objects: 1, Decrypted: 1}}, r.EncryptionKeys)
		require.Equal(t, []int64{7, 7, 1, 1}, []int64{r.Objects, r.Clusters[0].Objects, r.Clusters[0].Resources["secrets"], r.OtherValues})
		require.Equal(t, fmt.Sprintf("etcdutl snapshot restore %s --data-dir etcd-restored --mark-compacted --bump-revision %d", file, r.Etcd.Bump), r.Etcd.Command)
		restored := etcdtest.Start(t, etcdtest.Restored(t, file, uint64(r.Etcd.Bump))).Set(t, "/first", "")
		require.Greater(t, restored, int64(ranOn))
		require.Less(t, restored, time.Now().Add(2*time.Hour).UnixNano())
	}
	require.Regexp(t, `were not read(.|\n)*gzip -dc < `, nowhere.run("verify", packed(t, export)))
	wrongKey := storedtest.WriteKeys(t.TempDir(), "aesgcm", "secrets", "other")
	require.Contains(t, nowhere.fails("would not restore", "verify", export, "--"+encryptionFlag, wrongKey), "cannot decrypt 1 value under the key aesgcm:v1:one")

	for key, value := range map[string]string{"/registry/pods/shop/web": "k8s\x00\xff", "/registry/example.com/shelves/low": "{", "/registry/big": strings.Repeat("x", 3<<20)} {
		rows := []table.Row{{Key: key, Value: []byte(value)}, {Key: "/registry/apiextensions.k8s.io/customresourcedefinitions/shelves.example.com", Value: []byte(shelfDefinition)}}
		require.Regexp(t, "Problem: .*"+key, nowhere.fails("would not restore", "verify", etcdtest.WriteSnapshot(t, rows)))
	}
	whole, err := os.ReadFile(export)
	require.NoError(t, err)
	flipped := bytes.ReplaceAll(whole, []byte("blue"), []byte("glue"))
	for cause, content := range map[string][]byte{
		"lost the checksum": flipped[:len(whole)-32], "checksum does not match": flipped, "truncated": whole[:len(whole)/2], "not an etcd snapshot": []byte("kind: Pod"), "it is empty": nil,
	} {
		file := etcdtest.WriteFile(t, content)
		nowhere.fails(cause, "verify", file)
		nowhere.fails(cause, "get", "cm", "settings", "--from", file)
		o.fails(cause, "restore", "--all", "--yes", "--from", file)
		o.fails(cause, "import", file, "--to", "/other")
	}
	o.fails("is no export", "export", keys)
	o.run("export", packed(t, export))
	nowhere.fails("no such file", "verify", filepath.Join(t.TempDir(), "absent"))
}
