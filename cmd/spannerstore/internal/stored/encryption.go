package stored

import (
	"bytes"
	"strings"

	"google.golang.org/protobuf/proto"
	kmstypes "k8s.io/apiserver/pkg/storage/value/encrypt/envelope/kmsv2/v2"
)

// Encryption names the provider and key that encrypted value, such as "aescbc:v1:key1" or "kms:v2:vault:key1".
// It is empty if value is not encrypted. A part that is not printable is quoted.
func Encryption(value []byte) string {
	if EncodingOf(value) != Encrypted {
		return ""
	}
	// Provider, version and name precede the ciphertext.
	fields := bytes.SplitN(value[len(encryptedPrefix):], []byte(":"), 4)
	if len(fields) < 4 {
		return "an unknown provider"
	}
	var parts []string
	for _, field := range fields[:3] {
		parts = append(parts, Printable(string(field)))
	}
	// With KMS the name is the plugin's. Version 2 has the key's ID beside the ciphertext, and version 1 has it nowhere.
	var envelope kmstypes.EncryptedObject
	if parts[0] == "kms" && parts[1] == "v2" && proto.Unmarshal(fields[3], &envelope) == nil && envelope.KeyID != "" {
		parts = append(parts, Printable(envelope.KeyID))
	}
	return strings.Join(parts, ":")
}

// PluginOf splits a name from Encryption into the KMS plugin and its key's ID. Both are empty for any other provider.
func PluginOf(key string) (plugin, id string) {
	parts := strings.SplitN(key, ":", 4)
	if parts[0] != "kms" || len(parts) < 3 {
		return "", ""
	}
	return strings.Join(parts[:3], ":"), strings.Join(parts[3:], "")
}
