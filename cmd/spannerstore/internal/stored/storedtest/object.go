// Package storedtest makes objects as an apiserver would store them, for tests. Its inputs are constants, so it panics at a mistake.
package storedtest

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"k8s.io/apimachinery/pkg/util/managedfields/managedfieldstest"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/yaml"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// UID makes a UID of a hexadecimal digit.
func UID(digit string) types.UID {
	return types.UID(strings.ReplaceAll("xxxxxxxx-xxxx-4xxx-8xxx-xxxxxxxxxxxx", "x", digit))
}

// Object is one version of an object. Its methods return later ones.
type Object struct{ fields *unstructured.Unstructured }

// New returns an empty object of a kind such as "apps/v1 Deployment", with the UID of a digit.
func New(kind, name, digit string) Object {
	apiVersion, kind, _ := strings.Cut(kind, " ")
	fields := &unstructured.Unstructured{}
	fields.SetAPIVersion(apiVersion)
	fields.SetKind(kind)
	fields.SetName(name)
	fields.SetUID(UID(digit))
	return Object{fields}
}

// Set applies a merge patch in YAML, and leaves managedFields alone, as the apiserver's own writes do.
func (o Object) Set(patch string) Object {
	patched := &unstructured.Unstructured{}
	check(patched.UnmarshalJSON(must(jsonpatch.MergePatch(must(o.fields.MarshalJSON()), must(yaml.YAMLToJSON([]byte(patch)))))))
	return Object{patched}
}

// By applies a patch as a field manager, with upstream's bookkeeping.
func (o Object) By(manager, patch string) Object {
	tracker := managedfieldstest.NewFakeFieldManager(managedfields.NewDeducedTypeConverter(), o.fields.GroupVersionKind())
	live := o.fields.DeepCopy()
	// Tracking begins with a creation, which upstream tells by the missing UID.
	live.SetUID("")
	return Object{must(tracker.Update(live, o.Set(patch).fields, manager)).(*unstructured.Unstructured)}
}

// OwnedBy adds a manager's reference to the object's controller.
func (o Object) OwnedBy(manager string, owner Object) Object {
	reference := metav1.NewControllerRef(owner.fields, owner.fields.GroupVersionKind())
	return o.By(manager, fmt.Sprintf("{metadata: {ownerReferences: [%s]}}", must(json.Marshal(reference))))
}

// Terminating begins the object's deletion.
func (o Object) Terminating() Object {
	return o.Set(`{metadata: {deletionTimestamp: "2026-03-01T09:30:00Z"}}`)
}

// Value returns protobuf for a built-in kind, and JSON for the rest.
func (o Object) Value() []byte {
	typed, err := scheme.Scheme.New(o.fields.GroupVersionKind())
	if err != nil {
		return must(o.fields.MarshalJSON())
	}
	check(runtime.DefaultUnstructuredConverter.FromUnstructuredWithValidation(o.fields.Object, typed, true))
	return must(runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), typed))
}

// Stored returns the object as it is read from the database.
func (o Object) Stored() *stored.Object { return stored.NewObject(o.Value()) }

// WithUnknownField returns a built-in object as a newer Kubernetes might store it.
func (o Object) WithUnknownField(contents string) *stored.Object {
	const prefix = "k8s\x00"
	var envelope runtime.Unknown
	check(envelope.Unmarshal(o.Value()[len(prefix):]))
	envelope.Raw = protowire.AppendString(protowire.AppendTag(envelope.Raw, 99, protowire.BytesType), contents)
	return stored.NewObject(append([]byte(prefix), must(envelope.Marshal())...))
}

// WriteKeys writes an encryption configuration for resources, and returns its path. A key's secret is its name, and the first is the current one.
func WriteKeys(dir, provider, resources string, names ...string) string {
	var keys []string
	for _, name := range names {
		keys = append(keys, fmt.Sprintf("{name: %s, secret: %q}", name, base64.StdEncoding.EncodeToString(fmt.Appendf(nil, "%32s", name))))
	}
	path := filepath.Join(dir, "encryption.yaml")
	check(os.WriteFile(path, fmt.Appendf(nil, `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources: [{resources: [%s], providers: [{%s: {keys: [%s]}}]}]`, resources, provider, strings.Join(keys, ", ")), 0o600))
	return path
}

func must[Result any](result Result, err error) Result {
	check(err)
	return result
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
