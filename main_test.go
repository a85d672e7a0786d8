package spannerstore

import (
	"cmp"
	"context"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/testutil"

	"github.com/spannerstore/spannerstore/internal/faultproxy"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/spannertest"
)

// patience bounds waits for what must happen. It is no measure of speed.
const patience = time.Minute

func TestMain(m *testing.M) { os.Exit(spannertest.Run(m)) }

var (
	scheme   = newScheme()
	codecs   = serializer.NewCodecFactory(scheme)
	podCodec = codecs.CodecForVersions(protobuf.NewSerializer(scheme, scheme), codecs.UniversalDeserializer(),
		examplev1.SchemeGroupVersion, runtime.InternalGroupVersioner)
	pods = schema.GroupResource{Resource: "pods"}
)

func newScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, metav1.SchemeGroupVersion)
	utilruntime.Must(example.AddToScheme(scheme))
	utilruntime.Must(examplev1.AddToScheme(scheme))
	return scheme
}

func newPod() runtime.Object     { return &example.Pod{} }
func newPodList() runtime.Object { return &example.PodList{} }

// openBackend opens config.Database, or a new database, until the test ends.
func openBackend(t testing.TB, config Config, tuning tuning) *Backend {
	t.Helper()
	if config.Database == "" {
		config.Database = spannertest.NewDatabase(t)
	}
	backend, err := open(t.Context(), config, tuning)
	require.NoError(t, err)
	t.Cleanup(backend.Close)
	return backend
}

// openBehindProxy is openBackend through a proxy of its own. It needs the emulator.
func openBehindProxy(t testing.TB, config Config, tuning tuning) (*Backend, *faultproxy.Proxy) {
	t.Helper()
	proxy := startProxy(t)
	config.ClientOptions = proxy.ClientOptions()
	return openBackend(t, config, tuning), proxy
}

func startProxy(t testing.TB) *faultproxy.Proxy {
	t.Helper()
	emulator := os.Getenv("SPANNER_EMULATOR_HOST")
	require.NotEmpty(t, emulator, "the proxy works only with the emulator")
	proxy, err := faultproxy.Start(emulator)
	require.NoError(t, err)
	t.Cleanup(proxy.Close)
	return proxy
}

// useOwnEmulator gives a test that is not parallel a new emulator. The shared one
// grows slower with all that it has done.
func useOwnEmulator(t testing.TB, flags ...string) {
	t.Helper()
	if os.Getenv(spannertest.InstanceVariable) != "" {
		return
	}
	emulator, err := spannertest.Launch(t.Context(), flags...)
	require.NoError(t, err)
	t.Cleanup(emulator.Stop)
	t.Setenv("SPANNER_EMULATOR_HOST", emulator.Host)
}

func newStore(t testing.TB, backend *Backend, config storagebackend.Config, resourcePrefix string, hooks Hooks) *store {
	t.Helper()
	config.Codec = cmp.Or(config.Codec, podCodec)
	created, destroy, err := backend.CreateWithHooks(*config.ForResource(pods), newPod, newPodList, resourcePrefix, hooks)
	require.NoError(t, err)
	t.Cleanup(destroy)
	return created.(*store)
}

func podStore(t testing.TB, backend *Backend) *store {
	t.Helper()
	return newStore(t, backend, storagebackend.Config{Prefix: "/registry"}, "/pods/", Hooks{})
}

func podKey(name string) string { return "/pods/ns/" + name }

func pod(name, payload string) *example.Pod {
	return &example.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}, Spec: example.PodSpec{Hostname: payload}}
}

func create(t testing.TB, s storage.Interface, name, payload string) *example.Pod {
	t.Helper()
	out := &example.Pod{}
	require.NoError(t, s.Create(t.Context(), podKey(name), pod(name, payload), out, 0))
	return out
}

func replaceWith(object *example.Pod, ttl uint64) storage.UpdateFunc {
	return func(runtime.Object, storage.ResponseMeta) (runtime.Object, *uint64, error) {
		return object.DeepCopy(), &ttl, nil
	}
}

func update(t testing.TB, s storage.Interface, name, payload string) *example.Pod {
	t.Helper()
	out := &example.Pod{}
	require.NoError(t, s.GuaranteedUpdate(t.Context(), podKey(name), out, false, nil, replaceWith(pod(name, payload), 0), nil))
	return out
}

func remove(t testing.TB, s storage.Interface, name string) *example.Pod {
	t.Helper()
	out := &example.Pod{}
	require.NoError(t, s.Delete(t.Context(), podKey(name), out, nil, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{}))
	return out
}

func everything(resourceVersion string) storage.ListOptions {
	return storage.ListOptions{ResourceVersion: resourceVersion, Recursive: true, Predicate: storage.Everything}
}

func listPods(t testing.TB, s storage.Interface) *example.PodList {
	t.Helper()
	list := &example.PodList{}
	require.NoError(t, s.GetList(t.Context(), "/pods/", everything(""), list))
	return list
}

func watchPods(t testing.TB, s storage.Interface, opts storage.ListOptions) watch.Interface {
	t.Helper()
	w, err := s.Watch(context.WithoutCancel(t.Context()), "/pods/", opts)
	require.NoError(t, err)
	t.Cleanup(w.Stop)
	return w
}

func nextEvent(t testing.TB, w watch.Interface) watch.Event {
	t.Helper()
	select {
	case event, open := <-w.ResultChan():
		require.True(t, open, "the watch ended without an event")
		return event
	case <-time.After(patience):
		require.FailNow(t, "no watch event came")
		return watch.Event{}
	}
}

func requireEvent(t testing.TB, w watch.Interface, kind watch.EventType, object *example.Pod) {
	t.Helper()
	require.Equal(t, watch.Event{Type: kind, Object: object}, nextEvent(t, w))
}

// requireEnd wants an ERROR event with a status code, and nothing after it.
func requireEnd(t testing.TB, w watch.Interface, code int32) {
	t.Helper()
	event := nextEvent(t, w)
	require.Equal(t, watch.Error, event.Type, "got %v", event.Object)
	require.Equal(t, code, event.Object.(*metav1.Status).Code, "got %v", event.Object)
	_, open := <-w.ResultChan()
	require.False(t, open, "an event followed the error")
}

func eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(20 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "waited in vain until %s", what)
	}
}

func revisionOf(object runtime.Object) revision.Revision {
	rev, err := parseRevision(object.(metav1.Common).GetResourceVersion())
	utilruntime.Must(err)
	return rev
}

func counted(t testing.TB, counter metrics.CounterMetric) int {
	t.Helper()
	value, err := testutil.GetCounterMetricValue(counter)
	require.NoError(t, err)
	return int(value)
}
