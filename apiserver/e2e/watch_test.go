package e2e

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/tools/cache"
)

// openWatch returns a watch that ends with the test, or when patience runs out.
func openWatch(t *testing.T, open cache.WatchFuncWithContext, options metav1.ListOptions) watch.Interface {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	changes, err := open(ctx, options)
	require.NoError(t, err)
	return changes
}

// requireEvent checks the next event, and returns its object.
func requireEvent(t *testing.T, changes watch.Interface, kind watch.EventType, name string) metav1.Object {
	t.Helper()
	event, open := <-changes.ResultChan()
	require.True(t, open, "the watch ended before %s %s", kind, name)
	require.Equal(t, kind, event.Type, "%+v", event.Object)
	object, err := meta.Accessor(event.Object)
	require.NoError(t, err)
	require.Equal(t, name, object.GetName())
	return object
}

// awaitObject waits until informer has exactly this version of the ConfigMap.
func awaitObject(t *testing.T, informer cache.SharedInformer, want *corev1.ConfigMap) {
	t.Helper()
	eventually(t, func(t *assert.CollectT) {
		got, _, err := informer.GetStore().Get(want)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	})
}

func (p pair) testInformer(t *testing.T) {
	ctx := t.Context()
	informer := coreinformers.NewConfigMapInformer(p.b.client, namespace, 0, nil)
	runInformer(t, informer)

	object := p.a.createConfigMap(t, "informed")
	awaitObject(t, informer, object)

	configMaps := p.a.client.CoreV1().ConfigMaps(namespace)
	object.Data = map[string]string{"changed": "yes"}
	object, err := configMaps.Update(ctx, object, metav1.UpdateOptions{})
	require.NoError(t, err)
	awaitObject(t, informer, object)

	require.NoError(t, configMaps.Delete(ctx, object.Name, metav1.DeleteOptions{}))
	eventually(t, func(t *assert.CollectT) {
		assert.NotContains(t, informer.GetStore().ListKeys(), "default/informed")
	})
}

func (p pair) testWatchList(t *testing.T) {
	p.a.createConfigMap(t, "streamed")
	template := &corev1.PodTemplate{ObjectMeta: named("streamed")}
	template.Template.Spec.Containers = []corev1.Container{{Name: "app", Image: "app"}}
	_, err := p.a.client.CoreV1().PodTemplates(namespace).Create(t.Context(), template, metav1.CreateOptions{})
	require.NoError(t, err)

	options := metav1.ListOptions{
		FieldSelector:        "metadata.name=streamed",
		SendInitialEvents:    new(true),
		AllowWatchBookmarks:  true,
		ResourceVersionMatch: metav1.ResourceVersionMatchNotOlderThan,
	}
	for source, open := range map[string]cache.WatchFuncWithContext{
		"the watch cache": p.b.client.CoreV1().ConfigMaps(namespace).Watch,
		"the store":       p.b.client.CoreV1().PodTemplates(namespace).Watch,
	} {
		changes := openWatch(t, open, options)
		requireEvent(t, changes, watch.Added, "streamed")
		bookmark := requireEvent(t, changes, watch.Bookmark, "")
		require.Equal(t, "true", bookmark.GetAnnotations()[metav1.InitialEventsAnnotationKey], source)
	}
}

func (p pair) testConsistentList(t *testing.T) {
	const rounds = 10
	ctx := t.Context()
	servedFromCache := func(resource string) float64 {
		metrics, reads := p.b.scrape(ctx, t), 0.0
		// Until v1.33 the label has the resource's key.
		for _, label := range []string{resource, "/" + resource} {
			reads += metrics.sum("apiserver_watch_cache_consistent_read_total", map[string]string{"resource": label, "success": "true", "fallback": "false"})
		}
		return reads
	}
	busyBefore, idleBefore := servedFromCache("configmaps"), servedFromCache("limitranges")

	for i := range rounds {
		created := p.a.createConfigMap(t, fmt.Sprint("consistent-", i))
		busy, err := p.b.client.CoreV1().ConfigMaps(namespace).List(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + created.Name})
		require.NoError(t, err)
		require.Len(t, busy.Items, 1)
		// Only progress notifications can tell this cache that it is up to date.
		_, err = p.b.client.CoreV1().LimitRanges(namespace).List(ctx, metav1.ListOptions{})
		require.NoError(t, err)
	}
	require.GreaterOrEqual(t, servedFromCache("configmaps")-busyBefore, float64(rounds))
	require.GreaterOrEqual(t, servedFromCache("limitranges")-idleBefore, float64(rounds))
}
