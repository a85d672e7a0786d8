package stored

import (
	"bytes"
	"errors"
	"reflect"

	"google.golang.org/protobuf/encoding/protowire"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/cbor"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"
)

// ErrUnknownFields refuses to encode an object again if that would lose a part of it.
var ErrUnknownFields = errors.New("it has fields that this build of spannerstore does not know")

// Edit returns the object with a change made to a copy of its fields, in the encoding that it has.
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
	return o.WithValue(value), nil
}

// FullyKnown reports whether Fields has all of the object. The protobuf of a newer Kubernetes can have more.
func (o *Object) FullyKnown() bool {
	if o.Fields() == nil {
		return false
	}
	if EncodingOf(o.Value) != Protobuf {
		return true
	}
	codec := protobuf.NewSerializer(scheme.Scheme, scheme.Scheme)
	typed, kind, err := codec.Decode(o.Value, nil, nil)
	if err != nil {
		return false
	}
	typed.GetObjectKind().SetGroupVersionKind(*kind)
	again, err := runtime.Encode(codec, typed)
	return err == nil && hasAllOf(again[len(protobufPrefix):], o.Value[len(protobufPrefix):])
}

func encode(object *unstructured.Unstructured, encoding Encoding) ([]byte, error) {
	switch encoding {
	case Protobuf:
		typed, err := scheme.Scheme.New(object.GroupVersionKind())
		if err != nil {
			return nil, err
		}
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, typed); err != nil {
			return nil, err
		}
		return runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), typed)
	case CBOR:
		return runtime.Encode(cbor.NewSerializer(scheme.Scheme, scheme.Scheme), object)
	default:
		return object.MarshalJSON()
	}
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
