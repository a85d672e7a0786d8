package spannerstore_test

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/spannerstore/spannerstore"
)

var (
	// configMaps is what a server's RESTOptionsGetter gives for the resource.
	configMaps = *storagebackend.NewDefaultConfig("/registry", runtime.NewCodec(
		scheme.Codecs.LegacyCodec(corev1.SchemeGroupVersion), scheme.Codecs.UniversalDeserializer(),
	)).ForResource(corev1.Resource("configmaps"))

	everything = storage.ListOptions{Recursive: true, Predicate: storage.Everything}
)

func newConfigMap() runtime.Object     { return &corev1.ConfigMap{} }
func newConfigMapList() runtime.Object { return &corev1.ConfigMapList{} }

func must(err error) {
	if err != nil {
		panic(err)
	}
}

// This lists, watches from the list's resource version, and writes. It needs an
// emulator, named in SPANNER_EMULATOR_HOST.
func Example() {
	ctx := context.Background()
	backend, err := spannerstore.Open(ctx, spannerstore.Config{
		Database:     "projects/example/instances/example/databases/basics",
		CreateSchema: true,
	})
	must(err)
	defer backend.Close()
	store, destroy, err := backend.Create(configMaps, newConfigMap, newConfigMapList, "/configmaps")
	must(err)
	defer destroy()

	var list corev1.ConfigMapList
	must(store.GetList(ctx, "/configmaps", everything, &list))
	since := everything
	since.ResourceVersion = list.ResourceVersion
	watcher, err := store.Watch(ctx, "/configmaps", since)
	must(err)
	defer watcher.Stop()

	const key = "/configmaps/default/greeting"
	greeting := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "greeting"}}
	must(store.Create(ctx, key, greeting, nil, 0))
	fmt.Println("exists:", storage.IsExist(store.Create(ctx, key, greeting, nil, 0)))
	must(store.Delete(ctx, key, newConfigMap(), nil, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{}))

	for range 2 {
		event := <-watcher.ResultChan()
		fmt.Println(event.Type, event.Object.(*corev1.ConfigMap).Name)
	}
	// Output:
	// exists: true
	// ADDED greeting
	// DELETED greeting
}

// The hooks note each object's storage key in an annotation.
func ExampleBackend_CreateWithHooks() {
	ctx := context.Background()
	backend, err := spannerstore.Open(ctx, spannerstore.Config{
		Database:     "projects/example/instances/example/databases/hooks",
		CreateSchema: true,
	})
	must(err)
	defer backend.Close()
	noteKey := func(object runtime.Object, key string) runtime.Object {
		metav1.SetMetaDataAnnotation(&object.(*corev1.ConfigMap).ObjectMeta, "example.com/key", key)
		return object
	}
	store, destroy, err := backend.CreateWithHooks(configMaps, newConfigMap, newConfigMapList, "/configmaps", spannerstore.Hooks{
		WrapWatchObject: noteKey,
		ListItemDecoded: func(_ context.Context, object runtime.Object, key string, _ int64) { noteKey(object, key) },
	})
	must(err)
	defer destroy()

	const key = "/configmaps/cluster-a/default/greeting"
	must(store.Create(ctx, key, newConfigMap(), nil, 0))
	var list corev1.ConfigMapList
	must(store.GetList(ctx, "/configmaps", everything, &list))
	fmt.Println(list.Items[0].Annotations["example.com/key"])
	must(store.Delete(ctx, key, newConfigMap(), nil, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{}))
	// Output: /registry/configmaps/cluster-a/default/greeting
}

func ExampleBackend_Close() {
	ctx := context.Background()
	backend, err := spannerstore.Open(ctx, spannerstore.Config{
		Database:     "projects/example/instances/example/databases/closed",
		CreateSchema: true,
	})
	must(err)
	store, destroy, err := backend.Create(configMaps, newConfigMap, newConfigMapList, "/configmaps")
	must(err)
	defer destroy()

	backend.Close()
	switch err := store.Create(ctx, "/configmaps/default/late", newConfigMap(), nil, 0); {
	case errors.Is(err, spannerstore.ErrUnknownOutcome):
		fmt.Println("it was in flight, and may have been applied")
	case errors.Is(err, spannerstore.ErrClosed):
		fmt.Println("it came too late")
	}
	// Output: it came too late
}
