package stored

import (
	"bytes"
	"errors"
	"reflect"
	"regexp"

	"google.golang.org/protobuf/encoding/protowire"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// ErrUnknownFields refuses to encode an object again if that would lose a part of it.
var ErrUnknownFields = errors.New("it has fields that this build of spannerstore does not know")

// Edit returns the object with a change made to a copy of its fields, in the encoding
// that it has. If the change alters nothing, it returns the same pointer.
func (o *Object) Edit(change func(*unstructured.Unstructured)) (*Object, error) {
	if !o.FullyKnown() {
		return nil, ErrUnknownFields
	}
	edited := &unstructured.Unstructured{Object: runtime.DeepCopyJSON(o.Fields())}
	change(edited)
	if reflect.DeepEqual(edited.Object, o.Fields()) {
		return o, nil
	}
	value, err := encode(edited, EncodingOf(o.Value))
	if err != nil {
		return nil, err
	}
	return o.withValue(value), nil
}

// With is Edit for one field.
func (o *Object) With(value any, path ...string) (*Object, error) {
	return o.Edit(func(edited *unstructured.Unstructured) { SetField(edited, value, path...) })
}

// SetField adds the maps on the path where they are missing.
func SetField(object *unstructured.Unstructured, value any, path ...string) {
	_ = unstructured.SetNestedField(object.Object, value, path...) // It fails only for an object that no apiserver would store.
}

const uuid = `([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})`

// wholeUID matches a string that is a UUID and no more. In JSON it has quotes that
// are not escaped. Elsewhere it follows its length, 36, and a field's tag or CBOR's type.
var wholeUID = map[Encoding]*regexp.Regexp{
	JSON:     regexp.MustCompile(`[^\\]"` + uuid + `"`),
	CBOR:     regexp.MustCompile(`[\x58\x78]\x24` + uuid),
	Protobuf: regexp.MustCompile(`[\x0a\x12\x1a\x22\x2a\x32\x3a\x42]\x24` + uuid),
}

// WithUIDs replaces each string that is a UID, unless replacement returns none for it. That covers the
// object's own UID, references to others, and a Job's selector. It works on the bytes, so fields
// that this build does not know survive. If it replaces nothing, it returns the same pointer.
func (o *Object) WithUIDs(replacement func(types.UID) types.UID) (*Object, error) {
	pattern := wholeUID[EncodingOf(o.Value)]
	if pattern == nil {
		return o, nil
	}
	value := bytes.Clone(o.Value)
	for _, match := range pattern.FindAllSubmatchIndex(o.Value, -1) {
		old := value[match[2]:match[3]]
		if uid := replacement(types.UID(old)); len(uid) == len(old) {
			copy(old, uid)
		}
	}
	replaced := o.withValue(value)
	if replaced == o || replaced.Meta().Name == o.Meta().Name && replaced.Meta().Namespace == o.Meta().Namespace {
		return replaced, nil
	}
	// It is named for a UID, and its name must go on matching its key.
	return replaced.Edit(func(edited *unstructured.Unstructured) {
		edited.SetName(o.Meta().Name)
		edited.SetNamespace(o.Meta().Namespace)
	})
}

// FullyKnown reports whether Fields has all of the object. The protobuf of a newer Kubernetes can have more.
func (o *Object) FullyKnown() bool {
	if o.Fields() == nil {
		return false
	}
	if EncodingOf(o.Value) != Protobuf {
		return true
	}
	typed, kind, err := serializers[Protobuf].Decode(o.Value, nil, nil)
	if err != nil {
		return false
	}
	typed.GetObjectKind().SetGroupVersionKind(*kind)
	again, err := runtime.Encode(serializers[Protobuf], typed)
	return err == nil && hasAllOf(again[len(protobufPrefix):], o.Value[len(protobufPrefix):])
}

// hasAllOf reports whether a protobuf message has every field of another that is not empty.
func hasAllOf(message, other []byte) bool {
	if bytes.Equal(message, other) {
		return true
	}
	have, _ := wireFields(message)
	want, valid := wireFields(other)
	for number, values := range want {
		for i, value := range values {
			switch {
			case i < len(have[number]) && hasAllOf(have[number][i], value):
			case len(value) == 0, bytes.Equal(value, []byte{0}):
			default:
				return false
			}
		}
	}
	return valid
}

func wireFields(message []byte) (fields map[protowire.Number][][]byte, valid bool) {
	fields = map[protowire.Number][][]byte{}
	for len(message) > 0 {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			return nil, false
		}
		_, _, tagSize := protowire.ConsumeTag(message)
		value := message[tagSize:size]
		if kind == protowire.BytesType {
			value, _ = protowire.ConsumeBytes(value)
		}
		fields[number] = append(fields[number], value)
		message = message[size:]
	}
	return fields, true
}
