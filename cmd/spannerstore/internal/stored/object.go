package stored

import (
	"bytes"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/spannerstore/spannerstore/internal/frame"
)

// Object is a stored value, which is decoded when it is first needed. What cannot be read
// is empty, and so is every part of a nil Object. It is not safe for concurrent use.
type Object struct {
	// Value is decrypted and inflated, if that was possible. So a restore writes no frame, which not every apiserver reads.
	Value []byte
	// Key names the encryption key that the value is stored under, if any.
	Key string

	metadata *metav1.PartialObjectMetadata
	fields   map[string]any
	decoded  bool
}

// NewObject returns the object in a stored value, without decrypting it.
func NewObject(value []byte) *Object { return &Object{Value: inflated(value), Key: Encryption(value)} }

// inflated leaves a frame that cannot be read as it is, for Decode to explain.
func inflated(value []byte) []byte {
	if plain, err := frame.Unpack(value); err == nil {
		return plain
	}
	return value
}

func (o *Object) withValue(value []byte) *Object {
	if bytes.Equal(value, o.Value) {
		return o
	}
	return &Object{Value: value, Key: o.Key}
}

// Encrypted reports whether the value is still encrypted.
func (o *Object) Encrypted() bool { return o != nil && EncodingOf(o.Value) == Encrypted }

// Meta returns the kind and the metadata, which the caller must not change.
func (o *Object) Meta() *metav1.PartialObjectMetadata {
	if o == nil {
		return &metav1.PartialObjectMetadata{}
	}
	if o.metadata == nil {
		o.metadata = &metav1.PartialObjectMetadata{}
		if o.readMetadata(o.metadata) != nil {
			o.metadata.Reset()
		}
	}
	return o.metadata
}

// readMetadata works for the protobuf of any type, since metadata is always the first field.
func (o *Object) readMetadata(into *metav1.PartialObjectMetadata) error {
	body, isProtobuf := bytes.CutPrefix(o.Value, []byte(protobufPrefix))
	if !isProtobuf {
		return runtime.DefaultUnstructuredConverter.FromUnstructured(o.Fields(), into)
	}
	var envelope runtime.Unknown
	if err := envelope.Unmarshal(body); err != nil {
		return err
	}
	into.APIVersion, into.Kind = envelope.APIVersion, envelope.Kind
	return into.Unmarshal(envelope.Raw)
}

// Readable reports whether the value is a Kubernetes object whose metadata can be read.
func (o *Object) Readable() bool { return o.Meta().Kind != "" }

// Terminating reports whether the object's deletion has begun.
func (o *Object) Terminating() bool { return o.Meta().DeletionTimestamp != nil }

// Fields returns the whole object, which the caller must not change.
func (o *Object) Fields() map[string]any {
	if o == nil {
		return nil
	}
	if !o.decoded {
		o.decoded = true
		if object, err := Decode(o.Value); err == nil {
			o.fields = object.Object
		}
	}
	return o.fields
}

// Text returns the string at a path.
func (o *Object) Text(path ...string) string { return Field[string](o.Fields(), path...) }

// List returns the list at a path.
func (o *Object) List(path ...string) []any { return Field[[]any](o.Fields(), path...) }

// Strings returns the map of strings at a path, such as labels.
func (o *Object) Strings(path ...string) map[string]string {
	found, _, _ := unstructured.NestedStringMap(o.Fields(), path...) // Another type counts as absent.
	return found
}

// Has reports whether there is a field at a path.
func (o *Object) Has(path ...string) bool {
	_, found, _ := unstructured.NestedFieldNoCopy(o.Fields(), path...) // Another type counts as absent.
	return found
}

// Map is a decoded object, or a map within one.
type Map = map[string]any

// Field returns what is at a path, and not a copy. A field of another type counts as absent.
func Field[Type string | int64 | []any | Map](in Map, path ...string) Type {
	field, _, _ := unstructured.NestedFieldNoCopy(in, path...)
	typed, _ := field.(Type)
	return typed
}

// Items returns the maps in the list at a path, and not copies.
func Items(in Map, path ...string) (items []Map) {
	for _, entry := range Field[[]any](in, path...) {
		if item, isMap := entry.(Map); isMap {
			items = append(items, item)
		}
	}
	return items
}
