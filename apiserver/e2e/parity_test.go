package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apiextensions "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset/typed/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

// Each of these tests must pass on a real etcd too, or it does not describe etcd.
func TestClientsCannotTellSpannerFromEtcd(t *testing.T) {
	const noCaches = "--watch-cache-sizes=podtemplates#0,widgets.example.com#0"
	for name, storageFlags := range map[string]func(*testing.T) []string{
		"etcd":    func(t *testing.T) []string { return startEtcd(t, t.TempDir(), nil).flags(noCaches) },
		"Spanner": func(t *testing.T) []string { return local.SpannerFlags(spannertest.NewDatabase(t), noCaches) },
	} {
		t.Run(name, func(t *testing.T) {
			s := startServer(t, storageFlags(t)...)
			defineWidgets(t, s)
			t.Run("watch-cache-sizes", s.testCachesTurnedOff)
			t.Run("managedFields give way", s.testManagedFieldsGiveWay)
			t.Run("delete a collection", s.testDeleteCollection)
		})
	}
}

func (s *server) testCachesTurnedOff(t *testing.T) {
	metrics := s.scrape(t.Context(), t)
	assert.True(t, metrics.hasWatchCache("configmaps"))
	assert.False(t, metrics.hasWatchCache("podtemplates"))
	assert.False(t, metrics.hasWatchCache("widgets"))
}

// The object fits, but not together with a list of its fields.
func (s *server) testManagedFieldsGiveWay(t *testing.T) {
	ctx, fields := t.Context(), map[string]string{}
	for i := range 28_000 {
		fields[fmt.Sprintf("%s%05d", strings.Repeat("k", 31), i)] = "v"
	}
	withFields := func(widget *unstructured.Unstructured, section string) *unstructured.Unstructured {
		require.NoError(t, unstructured.SetNestedStringMap(widget.Object, fields, section))
		return widget
	}
	small := func(name string) *unstructured.Unstructured {
		widget, err := s.widgets().Create(ctx, newWidget(name), metav1.CreateOptions{})
		require.NoError(t, err)
		require.NotEmpty(t, widget.GetManagedFields())
		return widget
	}
	requireStored := func(section string) func(*unstructured.Unstructured, error) {
		return func(widget *unstructured.Unstructured, err error) {
			t.Helper()
			require.NoError(t, err)
			require.Len(t, widget.Object[section], len(fields))
			require.Empty(t, widget.GetManagedFields())
		}
	}

	requireStored("spec")(s.widgets().Create(ctx, withFields(newWidget("created"), "spec"), metav1.CreateOptions{}))
	requireStored("spec")(s.widgets().Update(ctx, withFields(small("updated"), "spec"), metav1.UpdateOptions{}))
	patch, err := json.Marshal(map[string]map[string]string{"spec": fields})
	require.NoError(t, err)
	requireStored("spec")(s.widgets().Patch(ctx, small("patched").GetName(), types.MergePatchType, patch, metav1.PatchOptions{}))

	_, err = apiextensions.NewForConfigOrDie(s.RESTConfig()).CustomResourceDefinitions().Patch(ctx, widgets.GroupResource().String(), types.JSONPatchType,
		[]byte(`[{"op": "add", "path": "/spec/versions/0/subresources", "value": {"status": {}}}]`), metav1.PatchOptions{})
	require.NoError(t, err)
	eventually(t, func(t *assert.CollectT) {
		_, err := s.widgets().Get(ctx, "patched", metav1.GetOptions{}, "status")
		assert.NoError(t, err)
	})
	requireStored("status")(s.widgets().UpdateStatus(ctx, withFields(small("reported"), "status"), metav1.UpdateOptions{}))
}

func (s *server) testDeleteCollection(t *testing.T) {
	ctx, events := t.Context(), s.client.CoreV1().Events(namespace)
	var creators errgroup.Group
	creators.SetLimit(50)
	for i := range 500 {
		creators.Go(func() error {
			event := &corev1.Event{ObjectMeta: named(fmt.Sprint("event-", i)), InvolvedObject: corev1.ObjectReference{Namespace: namespace}}
			_, err := events.Create(ctx, event, metav1.CreateOptions{})
			return err
		})
	}
	require.NoError(t, creators.Wait())
	commits := func() float64 { return s.scrape(ctx, t).sum("spannerstore_commit_batch_size_count", nil) }
	before := commits()
	require.NoError(t, events.DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
	require.Less(t, commits()-before, 500.0, "deletes share commits")
	left, err := events.List(ctx, metav1.ListOptions{})
	require.NoError(t, err)
	require.Empty(t, left.Items)
}
