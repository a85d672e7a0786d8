package stored

import (
	"bytes"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/internal/frame"
)

// Object is a value, decoded as far as it is asked about. What cannot be read
// is empty, and so is everything of a nil Object. It is not safe for concurrent use.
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

// WithValue returns another version of the object.
func (o *Object) WithValue(value []byte) *Object {
	if bytes.Equal(value, o.Value) {
		return o
	}
	return &Object{Value: value, Key: o.Key}
}

// Sealed reports whether the value is still encrypted.
func (o *Object) Sealed() bool { return o != nil && EncodingOf(o.Value) == Encrypted }

// Meta returns the kind and the metadata, which the caller must not change.
func (o *Object) Meta() *metav1.PartialObjectMetadata {
	if o == nil {
		return &metav1.PartialObjectMetadata{}
	}
	if o.metadata == nil {
		var err error
		if o.metadata, err = MetadataOf(o.Value); err != nil {
			o.metadata = &metav1.PartialObjectMetadata{}
		}
	}
	return o.metadata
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
func (o *Object) Text(path ...string) string {
	text, _, _ := unstructured.NestedString(o.Fields(), path...) // Another type counts as absent.
	return text
}

// List returns the list at a path.
func (o *Object) List(path ...string) []any {
	field, _, _ := unstructured.NestedFieldNoCopy(o.Fields(), path...) // Another type counts as absent.
	list, _ := field.([]any)
	return list
}
