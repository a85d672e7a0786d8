package e2e

import (
	"context"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/tools/cache"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/internal/etcdfile"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/transfer"
	"github.com/spannerstore/spannerstore/spannertest"
)

const (
	migratedNodePort = 30080
	migratedEventKey = "/registry/events/default/happened"
)

// migration is one server address, with an informer that stays up while the
// storage behind the address changes.
type migration struct {
	*server
	encryption string
	informer   cache.SharedInformer
}

// The binaries come from a release archive, so this tests `make dist` too.
func TestMigrationFromEtcdAndBack(t *testing.T) {
	release := unpackRelease(t)
	database := spannertest.DatabaseName(t)
	operate := func(args ...string) string { return release.spannerstore(t, append(args, "--database="+database)...) }

	origin := etcdtest.Start(t)
	m := migration{encryption: encryptSecretsFlag(t)}
	m.server = newServer(t, "--etcd-servers="+origin.URL, m.encryption)
	m.Binary = release.path("kube-apiserver")
	start(t, m.server)
	m.populate(t)
	m.informer = dynamicinformer.NewFilteredDynamicInformer(m.dynamic, widgets, namespace, 0, nil, nil).Informer()
	runInformer(t, m.informer)

	left := m.leave(t)
	operate("init")
	snapshot := origin.Save(t)
	origin.Stop()
	interruptImport(t, database, snapshot)
	m.Flags = local.SpannerFlags(database, m.encryption)
	m.launch(t)
	require.ErrorContains(t, m.WaitReady(t.Context(), m.process), "an import into /registry/ is unfinished")
	assert.Contains(t, operate("import", snapshot), "were there already")
	m.arrive(t, left, "spanner", local.SpannerFlags(database)...)
	assert.True(t, strings.HasPrefix(storedValue(t, database, "/registry/secrets/default/login"), ciphertextPrefix))
	assert.InDelta(t, time.Hour, storedRows(t, database, migratedEventKey)[migratedEventKey].TTL, float64(10*time.Minute))
	assert.Regexp(t, `widgets\.example\.com +3 `, operate("status"))
	assert.Contains(t, operate("get", "services", "front"), "nodePort: 30080")
	assert.Contains(t, operate("get", "customresourcedefinitions", "widgets.example.com"), "kind: Widget")
	assert.Contains(t, operate("get", "apiservices", "v1.example.com"), "group: example.com")
	// The informer must see this too, as it does an apiserver's deletion.
	operate("rm", "widgets", "before-rm", "--yes")
	m.awaitInformer(t, "before-etcd", "made-on-spanner")

	left = m.leave(t)
	exported := filepath.Join(t.TempDir(), "export.db")
	operate("export", exported)
	restored := etcdtest.Start(t, etcdtest.Restored(t, exported, 0))
	m.arrive(t, left, "etcd", "--etcd-servers="+restored.URL)
	m.awaitInformer(t, "made-on-etcd", "made-on-spanner")
	event, err := restored.Get(t.Context(), migratedEventKey)
	require.NoError(t, err)
	lease, err := restored.TimeToLive(t.Context(), clientv3.LeaseID(event.Kvs[0].Lease))
	require.NoError(t, err)
	assert.InDelta(t, time.Hour.Seconds(), lease.TTL, (20 * time.Minute).Seconds())
}

// stopBeforeVerifying is the progress of an import that has written every object, but is not let finish.
type stopBeforeVerifying struct {
	progress.Silent
	stop context.CancelFunc
}

func (p stopBeforeVerifying) Begin(phase string, _ int64) {
	if phase == "verifying" {
		p.stop()
	}
}

func interruptImport(t *testing.T, database, snapshot string) {
	t.Helper()
	command := enginetest.Connect(t, database).Engine
	source, err := etcdfile.Open(t.Context(), snapshot, progress.Silent{})
	require.NoError(t, err)
	defer source.Close()

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	_, err = transfer.Import(ctx, command, source, transfer.ImportOptions{Prefix: "/", Progress: stopBeforeVerifying{stop: stop}})
	require.ErrorContains(t, err, "the import is unfinished")
}

func (m migration) populate(t *testing.T) {
	defineWidgets(t, m.server)
	for _, name := range []string{"before-spanner", "before-rm", "before-etcd"} {
		_, err := m.widgets().Create(t.Context(), newWidget(name, "an entry"), metav1.CreateOptions{})
		require.NoError(t, err)
	}
	m.createSecret(t, "login", "correct horse")
	m.createEvent(t, "happened")
	_, err := m.createNodePort(t.Context(), "front", migratedNodePort)
	require.NoError(t, err)
	// The aggregator registers the group in its own time.
	m.awaitAPIService(t)
}

func (m migration) awaitAPIService(t *testing.T) {
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		body, err := m.get(ctx, "/apis/apiregistration.k8s.io/v1/apiservices/v1.example.com")
		assert.NoError(t, err)
		assert.Contains(t, body, `"type":"Available"`)
	})
}

// departure is what a server had when it stopped.
type departure struct {
	objects         map[string]unstructured.Unstructured
	resourceVersion string
}

func (m migration) leave(t *testing.T) departure {
	t.Helper()
	list, err := m.widgets().List(t.Context(), metav1.ListOptions{})
	require.NoError(t, err)
	left := departure{objects: m.everything(t), resourceVersion: list.GetResourceVersion()}
	for _, key := range []string{"secrets/default/login", "events/default/happened", "services/default/front", "widgets.example.com/default/before-etcd"} {
		require.Contains(t, left.objects, key)
	}
	m.stop(t)
	return left
}

// arrive starts the server on new storage, checks it against what was left, and
// replaces one widget with another.
func (m migration) arrive(t *testing.T, left departure, storage string, flags ...string) {
	t.Helper()
	m.Flags = append([]string{m.encryption}, flags...)
	start(t, m.server)
	m.awaitAPIService(t)

	objects := m.everything(t)
	require.ElementsMatch(t, slices.Collect(maps.Keys(left.objects)), slices.Collect(maps.Keys(objects)))
	for key, object := range left.objects {
		assert.Equal(t, object, objects[key], key)
	}
	_, err := m.createNodePort(t.Context(), "rival", migratedNodePort)
	require.ErrorContains(t, err, "already allocated")

	// Widgets have a watch cache, and Events have none.
	for _, resource := range []schema.GroupVersionResource{widgets, {Version: "v1", Resource: "events"}} {
		m.requireExpired(t, resource, left.resourceVersion)
	}
	require.NoError(t, m.widgets().Delete(t.Context(), "before-"+storage, metav1.DeleteOptions{}))
	_, err = m.widgets().Create(t.Context(), newWidget("made-on-"+storage), metav1.CreateOptions{})
	require.NoError(t, err)
}

// requireExpired requires 410 for a watch, whether at once or as its first event.
func (m migration) requireExpired(t *testing.T, resource schema.GroupVersionResource, resourceVersion string) {
	t.Helper()
	changes, err := m.dynamic.Resource(resource).Watch(t.Context(),
		metav1.ListOptions{ResourceVersion: resourceVersion, TimeoutSeconds: new(int64(patience.Seconds()))})
	if err == nil {
		defer changes.Stop()
		event := <-changes.ResultChan()
		require.Equal(t, watch.Error, event.Type, resource)
		err = apierrors.FromObject(event.Object)
	}
	require.True(t, apierrors.IsResourceExpired(err), "%s: %v", resource, err)
}

// everything returns every object that the server lists, without its resourceVersion.
func (m migration) everything(t *testing.T) map[string]unstructured.Unstructured {
	t.Helper()
	served, err := m.client.Discovery().ServerPreferredResources()
	require.NoError(t, err)
	resources, err := discovery.GroupVersionResources(discovery.FilteredBy(discovery.SupportsAllVerbs{Verbs: []string{"list", "watch"}}, served))
	require.NoError(t, err)
	objects := map[string]unstructured.Unstructured{}
	for resource := range resources {
		// Each apiserver process renews a Lease that names it.
		list, err := m.dynamic.Resource(resource).List(t.Context(), metav1.ListOptions{LabelSelector: "!apiserver.kubernetes.io/identity"})
		require.NoError(t, err)
		for _, object := range list.Items {
			object.SetResourceVersion("")
			objects[resource.GroupResource().String()+"/"+cache.MetaObjectToName(&object).String()] = object
		}
	}
	return objects
}

// awaitInformer waits until the informer has the named widgets, as the server has them.
func (m migration) awaitInformer(t *testing.T, names ...string) {
	t.Helper()
	var want []*unstructured.Unstructured
	for _, name := range names {
		widget, err := m.widgets().Get(t.Context(), name, metav1.GetOptions{})
		require.NoError(t, err)
		want = append(want, widget)
	}
	eventually(t, func(t *assert.CollectT) { assert.ElementsMatch(t, want, m.informer.GetStore().List()) })
}
