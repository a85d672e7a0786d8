// Package pods acts as a client of a storage.Interface in tests, with upstream's
// example pods as its objects. Each function fails the test on an error.
package pods

import (
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
)

// The example pods, and how they are stored.
var (
	versioner = storage.APIObjectVersioner{}
	scheme    = newScheme()
	Codecs    = serializer.NewCodecFactory(scheme)
	Codec     = Codecs.CodecForVersions(protobuf.NewSerializer(scheme, scheme), Codecs.UniversalDeserializer(),
		examplev1.SchemeGroupVersion, runtime.InternalGroupVersioner)
	Resource = schema.GroupResource{Resource: "pods"}
)

func newScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, metav1.SchemeGroupVersion)
	utilruntime.Must(example.AddToScheme(scheme))
	utilruntime.Must(examplev1.AddToScheme(scheme))
	return scheme
}

// New returns an empty pod.
func New() runtime.Object { return &example.Pod{} }

// NewList returns an empty list.
func NewList() runtime.Object { return &example.PodList{} }

// Key returns the key of a pod.
func Key(name string) string { return "/pods/ns/" + name }

// Pod returns a pod that carries payload.
func Pod(name, payload string) *example.Pod {
	return &example.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}, Spec: example.PodSpec{Hostname: payload}}
}

// RevisionOf returns the resource version of an object or a list.
func RevisionOf(object runtime.Object) revision.Revision {
	return ParseVersion(object.(metav1.Common).GetResourceVersion())
}

// ParseVersion gives zero for the empty version, and panics on a malformed one.
func ParseVersion(resourceVersion string) revision.Revision {
	parsed, err := versioner.ParseResourceVersion(resourceVersion)
	utilruntime.Must(err)
	return revision.Revision(parsed)
}

// VersionOf returns rev as a resource version.
func VersionOf(rev revision.Revision) string { return strconv.FormatInt(int64(rev), 10) }

// NumberedName returns names that sort as their numbers do.
func NumberedName(i int) string { return fmt.Sprintf("pod-%07d", i) }

// Describe gives a pod as name=payload.
func Describe(object runtime.Object) string {
	return object.(*example.Pod).Name + "=" + object.(*example.Pod).Spec.Hostname
}

// Attributes serves predicates.
func Attributes(object runtime.Object) (labels.Set, fields.Set, error) {
	pod := object.(*example.Pod)
	return pod.Labels, fields.Set{"metadata.name": pod.Name, "metadata.namespace": pod.Namespace, "spec.nodeName": pod.Spec.NodeName}, nil
}

// Create returns the pod as stored.
func Create(t testing.TB, s storage.Interface, name, payload string) *example.Pod {
	t.Helper()
	out := &example.Pod{}
	require.NoError(t, s.Create(t.Context(), Key(name), Pod(name, payload), out, 0))
	return out
}

// ReplaceWith is an update that ignores the current object.
func ReplaceWith(object *example.Pod, ttl uint64) storage.UpdateFunc {
	return func(runtime.Object, storage.ResponseMeta) (runtime.Object, *uint64, error) {
		return object.DeepCopy(), &ttl, nil
	}
}

// Update returns the pod as stored.
func Update(t testing.TB, s storage.Interface, name, payload string) *example.Pod {
	t.Helper()
	out := &example.Pod{}
	require.NoError(t, s.GuaranteedUpdate(t.Context(), Key(name), out, false, nil, ReplaceWith(Pod(name, payload), 0), nil))
	return out
}

// Remove returns the pod as it last was, at the revision of the delete.
func Remove(t testing.TB, s storage.Interface, name string) *example.Pod {
	t.Helper()
	out := &example.Pod{}
	require.NoError(t, s.Delete(t.Context(), Key(name), out, nil, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{}))
	return out
}

// Everything selects all pods.
func Everything(resourceVersion string) storage.ListOptions {
	return storage.ListOptions{ResourceVersion: resourceVersion, Recursive: true, Predicate: storage.Everything}
}

// OnlyNamed selects one pod by a field.
func OnlyNamed(name string) storage.ListOptions {
	opts := Everything("")
	opts.Predicate.Field, opts.Predicate.GetAttrs = fields.OneTermEqualSelector("metadata.name", name), Attributes
	return opts
}

// List returns all current pods.
func List(t testing.TB, s storage.Interface) *example.PodList {
	t.Helper()
	list := &example.PodList{}
	require.NoError(t, s.GetList(t.Context(), "/pods/", Everything(""), list))
	return list
}

// Factory is a *spannerstore.Backend, whose own tests import this package.
type Factory interface {
	Create(config storagebackend.ConfigForResource, newFunc, newListFunc func() runtime.Object,
		resourcePrefix string) (storage.Interface, factory.DestroyFunc, error)
}

// NewStore returns a store of pods under a path prefix, until the test ends.
func NewStore(t testing.TB, backend Factory, prefix string) storage.Interface {
	t.Helper()
	config := storagebackend.Config{Prefix: prefix, Codec: Codec}
	created, destroy, err := backend.Create(*config.ForResource(Resource), New, NewList, "/pods/")
	require.NoError(t, err)
	t.Cleanup(destroy)
	return created
}

// Encode returns a pod as it is stored.
func Encode(t testing.TB, name, payload string) []byte {
	t.Helper()
	value, err := runtime.Encode(Codec, Pod(name, payload))
	require.NoError(t, err)
	return value
}

// Fill writes pods 0 to count-1 under a path prefix in few commits, and returns their storage keys in order.
func Fill(t testing.TB, store *kv.Store, prefix string, count int, payload string) []string {
	t.Helper()
	keys, writes := make([]string, count), make([]table.Write, count)
	for i := range count {
		keys[i] = prefix + Key(NumberedName(i))
		writes[i] = table.Write{Key: keys[i], Value: Encode(t, NumberedName(i), payload)}
	}
	for group := range slices.Chunk(writes, 1000) {
		_, err := store.WriteAll(t.Context(), group)
		require.NoError(t, err)
	}
	return keys
}

// Etcd3Store returns upstream's store on a real etcd.
func Etcd3Store(t testing.TB, etcd *etcdtest.Server, config storagebackend.Config) storage.Interface {
	t.Helper()
	return Etcd3StoreAt(t, config, etcd.URL)
}

// Etcd3StoreAt is Etcd3Store for any servers of etcd's protocol.
func Etcd3StoreAt(t testing.TB, config storagebackend.Config, urls ...string) storage.Interface {
	t.Helper()
	config.Transport.ServerList = urls
	config.EventsHistoryWindow = storagebackend.DefaultEventsHistoryWindow
	s, destroy, err := createOnEtcd(*config.ForResource(Resource))
	require.NoError(t, err)
	t.Cleanup(destroy)
	return s
}
