package stored

import (
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/cbor"
	"k8s.io/apimachinery/pkg/runtime/serializer/json"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
)

func configMap(apiVersion, kind string) *corev1.ConfigMap {
	return &corev1.ConfigMap{
		TypeMeta:   metav1.TypeMeta{APIVersion: apiVersion, Kind: kind},
		ObjectMeta: metav1.ObjectMeta{Name: "settings"},
		Data:       map[string]string{"colour": "blue"},
	}
}

func TestDecodeReadsEveryStorageMediaType(t *testing.T) {
	for encoding, encoder := range map[Encoding]runtime.Encoder{
		Protobuf: protobuf.NewSerializer(scheme.Scheme, scheme.Scheme),
		CBOR:     cbor.NewSerializer(scheme.Scheme, scheme.Scheme),
		JSON:     json.NewSerializerWithOptions(json.DefaultMetaFactory, scheme.Scheme, scheme.Scheme, json.SerializerOptions{}),
		Other:    json.NewSerializerWithOptions(json.DefaultMetaFactory, scheme.Scheme, scheme.Scheme, json.SerializerOptions{Yaml: true}),
	} {
		t.Run(string(encoding), func(t *testing.T) {
			value, err := runtime.Encode(encoder, configMap("v1", "ConfigMap"))
			require.NoError(t, err)
			require.Equal(t, encoding, EncodingOf(value))
			object, err := Decode(value)
			require.NoError(t, err)
			decoded, err := object.MarshalJSON()
			require.NoError(t, err)
			require.JSONEq(t, `{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"settings"},"data":{"colour":"blue"}}`, string(decoded))
		})
	}
}

func TestDecodeSaysWhyItCannot(t *testing.T) {
	foreign, err := runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), configMap("example.com/v1", "Widget"))
	require.NoError(t, err)
	for value, want := range map[string]string{
		"k8s:enc:aescbc:v1:key1:\x01:\x02": "encrypted with aescbc:v1:key1",
		"k8s:enc:cut":                      "encrypted with an unknown provider",
		string(foreign):                    "a Widget of example.com/v1 in protobuf, and only Kubernetes' built-in types are known",
		"k8s\x00\xff\xff":                  "damaged protobuf: unexpected EOF",
		`{"health":"true"}`:                "not a Kubernetes object",
		"":                                 "not a Kubernetes object",
	} {
		_, err := Decode([]byte(value))
		require.EqualError(t, err, "the value is "+want)
	}
}

func TestMetadataAndUIDsInEveryMediaType(t *testing.T) {
	const old, renewed = "11111111-1111-4111-8111-111111111111", "22222222-2222-4222-8222-222222222222"
	for encoding, encoder := range map[Encoding]runtime.Encoder{
		Protobuf: protobuf.NewSerializer(scheme.Scheme, scheme.Scheme),
		CBOR:     cbor.NewSerializer(scheme.Scheme, scheme.Scheme),
		JSON:     json.NewSerializerWithOptions(json.DefaultMetaFactory, scheme.Scheme, scheme.Scheme, json.SerializerOptions{}),
	} {
		object := configMap("v1", "ConfigMap")
		object.OwnerReferences = []metav1.OwnerReference{{Name: "owner", UID: old}}
		object.Data = map[string]string{"volume": "pvc-" + old, "path": old + "/data", "quoted": `{"uid":"` + old + `"}`, "script": "echo $" + old}
		value, err := runtime.Encode(encoder, object)
		require.NoError(t, err)
		metadata := NewObject(value).Meta()
		require.Equal(t, object.OwnerReferences, metadata.OwnerReferences, encoding)
		require.Equal(t, "ConfigMap", metadata.Kind, encoding)

		replaced, err := NewObject(value).WithUIDs(func(uid types.UID) types.UID { return map[types.UID]types.UID{old: renewed}[uid] })
		require.NoError(t, err)
		object.OwnerReferences[0].UID = renewed
		want, err := runtime.Encode(encoder, object)
		require.NoError(t, err)
		require.Equal(t, string(want), string(replaced.Value), encoding)
	}
}
