package options_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/server"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/spannerstore/spannerstore/options"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestMain(m *testing.M) { os.Exit(spannertest.Run(m)) }

func open(t *testing.T, args []string) *options.Storage {
	t.Helper()
	spanner, _, err := parse(args...)
	require.NoError(t, err)
	opened, err := spanner.Open(t.Context())
	require.NoError(t, err)
	t.Cleanup(opened.Close)
	return opened
}

func restOptions(t *testing.T, s *options.Storage, resource string) generic.RESTOptions {
	t.Helper()
	etcd := s.EtcdOptions()
	upstream := &genericoptions.StorageFactoryRestOptionsFactory{Options: *etcd, StorageFactory: &genericoptions.SimpleStorageFactory{StorageConfig: etcd.StorageConfig}}
	opts, err := s.WrapRESTOptionsGetter(upstream).GetRESTOptions(schema.ParseGroupResource(resource), nil)
	require.NoError(t, err)
	return opts
}

func keyOfThing(object runtime.Object) (string, error) {
	return storage.NoNamespaceKeyFunc("/things/", object)
}
func newThing() runtime.Object  { return &corev1.ConfigMap{} }
func newThings() runtime.Object { return &corev1.ConfigMapList{} }

// newStore returns resource's store. Whatever the resource, it stores ConfigMaps under /things.
func newStore(t *testing.T, s *options.Storage, resource string) storage.Interface {
	t.Helper()
	opts := restOptions(t, s, resource)
	store, destroy, err := decorate(opts)
	require.NoError(t, err)
	t.Cleanup(destroy)
	return store
}

func listNames(t *testing.T, store storage.Interface) []string {
	t.Helper()
	var list corev1.ConfigMapList
	require.NoError(t, store.GetList(t.Context(), "/things", storage.ListOptions{Recursive: true, Predicate: storage.Everything}, &list))
	var names []string
	for _, item := range list.Items {
		names = append(names, item.Name)
	}
	return names
}

func TestOnEtcdNothingChanges(t *testing.T) {
	spanner, etcd, err := parse("--etcd-servers=http://127.0.0.1:2379")
	require.NoError(t, err)
	opened, err := spanner.Open(t.Context())
	require.NoError(t, err)
	defer opened.Close()

	require.Same(t, etcd, opened.EtcdOptions())
	config := server.NewConfig(scheme.Codecs)
	getter, checks := &genericoptions.StorageFactoryRestOptionsFactory{}, len(config.ReadyzChecks)
	config.RESTOptionsGetter = getter
	require.NoError(t, opened.ApplyTo(config))
	require.Same(t, getter, config.RESTOptionsGetter)
	require.Len(t, config.ReadyzChecks, checks)
	require.NoError(t, opened.CheckOverrides())
}

func TestWatchCacheFlags(t *testing.T) {
	database := spannertest.NewDatabase(t)
	for flag, want := range map[string]bool{
		"--watch-cache=true":               true,
		"--watch-cache=false":              false,
		"--watch-cache-sizes=configmaps#0": false,
		"--watch-cache-sizes=configmaps#9": true,
		"--watch-cache-sizes=secrets#0":    true,
	} {
		t.Run(flag, func(t *testing.T) {
			// Of the two kinds of store, only upstream's cache has this method.
			_, cached := newStore(t, open(t, onSpanner(database, flag)), "configmaps").(interface{ Stop() })
			require.Equal(t, want, cached)
		})
	}
}

func TestDatabaseOverrides(t *testing.T) {
	main, other := spannertest.NewDatabase(t), spannertest.NewDatabase(t)
	routed := open(t, onSpanner(main, "--watch-cache=false",
		"--spanner-database-overrides=/events#"+other+",apps/*#"+other+"/,apps/replicasets#"+main))
	for _, resource := range []string{"pods", "events", "events.events.k8s.io", "deployments.apps", "replicasets.apps"} {
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: resource}}
		require.NoError(t, newStore(t, routed, resource).Create(t.Context(), "/things/"+resource, object, nil, 0))
	}
	require.NoError(t, routed.CheckOverrides())
	require.Len(t, routed.WrapStorageFactory(nil).Configs(), 2, "a database is opened once, however it is spelled")

	for database, want := range map[string][]string{
		main:  {"pods", "replicasets.apps"},
		other: {"deployments.apps", "events", "events.events.k8s.io"},
	} {
		require.Equal(t, want, listNames(t, newStore(t, open(t, onSpanner(database)), "configmaps")))
	}
}

func TestOverrideOfNoResourceIsReported(t *testing.T) {
	database := spannertest.NewDatabase(t)
	opened := open(t, onSpanner(database, "--spanner-database-overrides=/event#"+database+",example.com/widgets#"+database))
	restOptions(t, opened, "events")
	require.ErrorContains(t, opened.CheckOverrides(), "--spanner-database-overrides entry /event matches no resource")
	restOptions(t, opened, "event")
	require.NoError(t, opened.CheckOverrides(), "a custom resource may be defined later")
}

func TestEtcdSettingsGoOnlyToEtcd(t *testing.T) {
	opened := open(t, onSpanner(spannertest.NewDatabase(t), "--etcd-db-metric-poll-interval=0", "--etcd-compaction-interval=1m",
		"--etcd-servers-overrides=/secrets#https://127.0.0.1:1", "--etcd-cafile=ca", "--etcd-certfile=crt", "--etcd-keyfile=key"))

	onEtcd := restOptions(t, opened, "secrets").StorageConfig
	require.Equal(t, []string{"https://127.0.0.1:1"}, onEtcd.Transport.ServerList)
	require.Equal(t, "ca crt key", onEtcd.Transport.TrustedCAFile+" "+onEtcd.Transport.CertFile+" "+onEtcd.Transport.KeyFile)
	require.Equal(t, time.Minute, onEtcd.CompactionInterval)

	endpoint := opened.EtcdOptions().StorageConfig
	require.Empty(t, endpoint.Transport.TrustedCAFile+endpoint.Transport.CertFile+endpoint.Transport.KeyFile)
	require.Zero(t, endpoint.CompactionInterval)
}

func TestSocketIsPrivateAndCloseLeavesNothing(t *testing.T) {
	database := spannertest.NewDatabase(t)
	before := goleak.IgnoreCurrent()
	opened := open(t, onSpanner(database))
	dir := filepath.Dir(strings.TrimPrefix(opened.EtcdOptions().StorageConfig.Transport.ServerList[0], "unix://"))
	info, err := os.Stat(dir)
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o700), info.Mode().Perm())

	opened.Close()
	require.NoDirExists(t, dir)
	goleak.VerifyNone(t, before)
}

func TestFailedOpenNamesTheCauseAndLeavesNothing(t *testing.T) {
	database, missing := spannertest.NewDatabase(t), spannertest.DatabaseName(t)
	for name, test := range map[string]struct{ tmpdir, override, want string }{
		"missing second database": {os.TempDir(), missing, "--spanner-database-overrides entry /events: "},
		"no temporary directory":  {filepath.Join(t.TempDir(), "missing"), database, "set TMPDIR to a writable directory"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("TMPDIR", test.tmpdir)
			defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
			spanner, _, err := parse(onSpanner(database, "--spanner-database-overrides=/events#"+test.override)...)
			require.NoError(t, err)
			_, err = spanner.Open(t.Context())
			require.ErrorContains(t, err, test.want)
		})
	}
}

// The finalizer of a CustomResourceDefinition does this.
func TestNewWatchCacheAnswersItsFirstList(t *testing.T) {
	opened := open(t, onSpanner(spannertest.NewDatabase(t)))
	for range 5 {
		require.Empty(t, listNames(t, newStore(t, opened, "configmaps")))
	}
}
