package stored

import (
	"bytes"
	"errors"
	"regexp"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

var errNoMetadata = errors.New("the value has no readable metadata")

// MetadataOf returns an object's kind and metadata. Unlike Decode it reads the
// protobuf of any type, since metadata is always the first field.
func MetadataOf(value []byte) (*metav1.PartialObjectMetadata, error) {
	value = inflated(value)
	metadata := &metav1.PartialObjectMetadata{}
	if EncodingOf(value) == Protobuf {
		var envelope runtime.Unknown
		if envelope.Unmarshal(value[len(protobufPrefix):]) != nil || metadata.Unmarshal(envelope.Raw) != nil {
			return nil, errNoMetadata
		}
		metadata.APIVersion, metadata.Kind = envelope.APIVersion, envelope.Kind
		return metadata, nil
	}
	object, err := Decode(value)
	if err != nil {
		return nil, err
	}
	if runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, metadata) != nil {
		return nil, errNoMetadata
	}
	return metadata, nil
}

const uuid = `([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})`

// wholeUID matches a string that is a UUID and no more. In JSON it has quotes that
// are not escaped. Elsewhere it follows its length, 36, and a field's tag or CBOR's type.
var wholeUID = map[Encoding]*regexp.Regexp{
	JSON:     regexp.MustCompile(`[^\\]"` + uuid + `"`),
	CBOR:     regexp.MustCompile(`[\x58\x78]\x24` + uuid),
	Protobuf: regexp.MustCompile(`[\x0a\x12\x1a\x22\x2a\x32\x3a\x42]\x24` + uuid),
}

// ReplaceUIDs returns value with each string that is a UID replaced, unless
// replacement returns none for it. That covers owner and object references, and
// a Job's selector. The length stays, so nothing is encoded again, and fields
// that this build does not know survive.
func ReplaceUIDs(value []byte, replacement func(types.UID) types.UID) []byte {
	pattern := wholeUID[EncodingOf(value)]
	if pattern == nil {
		return value
	}
	replaced := bytes.Clone(value)
	for _, match := range pattern.FindAllSubmatchIndex(value, -1) {
		old := replaced[match[2]:match[3]]
		if uid := replacement(types.UID(old)); len(uid) == len(old) {
			copy(old, uid)
		}
	}
	return replaced
}
