// Package stored reads, prints and edits the objects that kube-apiserver stores, without an apiserver.
package stored

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/cbor"
	"k8s.io/apimachinery/pkg/runtime/serializer/json"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/spannerstore/spannerstore/internal/frame"
)

// Encoding is how a value is stored.
type Encoding string

// The encodings that a value's first bytes tell apart.
const (
	Protobuf  Encoding = "protobuf"
	JSON      Encoding = "json"
	CBOR      Encoding = "cbor"
	Encrypted Encoding = "encrypted"
	// Compressed is a frame of Kubernetes 1.38 or later. An encrypted value may contain one too.
	Compressed Encoding = "compressed"
	// Other is the rest: YAML, or data that is not a Kubernetes object.
	Other Encoding = "other"
)

const (
	encryptedPrefix = "k8s:enc:"
	protobufPrefix  = "k8s\x00"
)

var errNoObject = errors.New("the value is not a Kubernetes object")

// EncodingOf returns the encoding of value.
func EncodingOf(value []byte) Encoding {
	switch {
	case bytes.HasPrefix(value, []byte(encryptedPrefix)):
		return Encrypted
	case bytes.HasPrefix(value, []byte(frame.Magic)):
		return Compressed
	case bytes.HasPrefix(value, []byte(protobufPrefix)):
		return Protobuf
	case bytes.HasPrefix(value, []byte("\xd9\xd9\xf7")):
		return CBOR
	case bytes.HasPrefix(value, []byte("{")):
		return JSON
	default:
		return Other
	}
}

var serializers = map[Encoding]runtime.Serializer{
	Protobuf: protobuf.NewSerializer(scheme.Scheme, scheme.Scheme),
	CBOR:     cbor.NewSerializer(scheme.Scheme, scheme.Scheme),
	JSON:     json.NewSerializerWithOptions(json.DefaultMetaFactory, scheme.Scheme, scheme.Scheme, json.SerializerOptions{}),
	Other:    json.NewSerializerWithOptions(json.DefaultMetaFactory, scheme.Scheme, scheme.Scheme, json.SerializerOptions{Yaml: true}),
}

// Decode returns the object in value, in the API version it is stored in.
func Decode(value []byte) (*unstructured.Unstructured, error) {
	value = inflated(value)
	switch encoding := EncodingOf(value); encoding {
	case Compressed:
		// What is still a frame is damaged, or contains another.
		_, err := frame.Unpack(value)
		return nil, cmp.Or(err, errNoObject)
	case Encrypted:
		return nil, fmt.Errorf("the value is encrypted with %s", Encryption(value))
	case Protobuf:
		return decodeProtobuf(value)
	default:
		object := &unstructured.Unstructured{}
		if _, _, err := serializers[encoding].Decode(value, nil, object); err != nil {
			// The decoder's message can quote the whole value.
			return nil, errNoObject
		}
		return object, nil
	}
}

// Check returns why no apiserver could decode the object, or nil. Of a type that is not built in, it checks only the metadata.
func (o *Object) Check() error {
	if EncodingOf(o.Value) != Protobuf {
		if o.Fields() != nil {
			return nil
		}
		_, err := Decode(o.Value)
		return err
	}
	_, _, err := serializers[Protobuf].Decode(o.Value, nil, nil)
	if err == nil || runtime.IsNotRegisteredError(err) && o.Readable() {
		return nil
	}
	return fmt.Errorf("the value is damaged protobuf: %w", err)
}

// decodeProtobuf knows only the built-in types, as protobuf has no field names.
func decodeProtobuf(value []byte) (*unstructured.Unstructured, error) {
	typed, kind, err := serializers[Protobuf].Decode(value, nil, nil)
	if runtime.IsNotRegisteredError(err) {
		return nil, fmt.Errorf("the value is a %s of %s in protobuf, and only Kubernetes' built-in types are known", Printable(kind.Kind), Printable(kind.GroupVersion().String()))
	}
	if err != nil {
		return nil, fmt.Errorf("the value is damaged protobuf: %w", err)
	}
	typed.GetObjectKind().SetGroupVersionKind(*kind)
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(typed)
	return &unstructured.Unstructured{Object: fields}, err
}

func encode(object *unstructured.Unstructured, encoding Encoding) ([]byte, error) {
	if encoding == CBOR {
		return runtime.Encode(serializers[CBOR], object)
	}
	if encoding != Protobuf {
		return object.MarshalJSON()
	}
	typed, err := scheme.Scheme.New(object.GroupVersionKind())
	if err != nil {
		return nil, err
	}
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, typed); err != nil {
		return nil, err
	}
	return runtime.Encode(serializers[Protobuf], typed)
}
