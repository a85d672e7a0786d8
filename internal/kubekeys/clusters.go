package kubekeys

import (
	"bytes"
	"fmt"
	"strings"
)

// apiserverService is the key of the Service "kubernetes". No other object's key can end like it, so it
// shows a cluster even if every value is encrypted.
const apiserverService = "services/specs/default/kubernetes"

// nodePorts ends the key of the ports in use. That of the Service IPs beside it must not count: an apiserver
// of 1.33 exits if another creates that key first, so its write must not wait for a record.
const nodePorts = "/ranges/servicenodeports"

// builtInKeys are some that every kube-apiserver creates under its prefix.
var builtInKeys = []string{"namespaces/default", "namespaces/kube-system", apiserverService}

// BuiltInKeys returns some keys that every cluster with this prefix would have.
func BuiltInKeys(prefix string) (keys []string) {
	for _, key := range builtInKeys {
		keys = append(keys, prefix+key)
	}
	return keys
}

// ClusterByKey returns the prefix of which key would be one of the BuiltInKeys, or "".
func ClusterByKey(key string) string {
	for _, builtIn := range builtInKeys {
		if prefix, found := strings.CutSuffix(key, builtIn); found && strings.HasSuffix(prefix, "/") {
			return prefix
		}
	}
	return ""
}

// ClusterProvenBy returns the prefix of the kube-apiserver that must have written a row, or "". The row is a Namespace,
// the Service "kubernetes", or the node ports, without which an apiserver does not become ready.
func ClusterProvenBy(key string, value []byte) string {
	if strings.HasSuffix(key, apiserverService) {
		return ClusterByKey(key)
	}
	// The key alone proves nothing, as a ConfigMap in a namespace "namespaces" has one like a Namespace's.
	prefix, resource := cutLastSegment(key[:max(strings.LastIndexByte(key, '/'), 0)])
	if resource == Namespaces.Path && isCoreKind(value, "Namespace") || strings.HasSuffix(key, nodePorts) && isCoreKind(value, "RangeAllocation") {
		return prefix + "/"
	}
	return ""
}

// isCoreKind reports whether a value starts as an object of a kind in the API version v1 does, in protobuf or in JSON.
func isCoreKind(value []byte, kind string) bool {
	inProtobuf := fmt.Appendf(nil, "k8s\x00\n%c\n\x02v1\x12%c%s", len(kind)+6, len(kind), kind)
	inJSON := fmt.Appendf(nil, `{"kind":%q,"apiVersion":"v1"`, kind)
	return bytes.HasPrefix(value, inProtobuf) || bytes.HasPrefix(value, inJSON)
}

// IsGroupIn reports whether prefix is where a cluster keeps an API group, such as /registry/wardle.example.com/.
// That is the usual --etcd-prefix of an aggregated apiserver.
func IsGroupIn(cluster, prefix string) bool {
	group, within := strings.CutPrefix(prefix, cluster)
	return within && cluster != "/" && strings.Count(group, "/") == 1 && strings.Contains(group, ".")
}

// UsualPrefix guesses a key's cluster from the key alone, or returns "". It is the first segment,
// with the next if that is "registry", or if two slashes show the own keys of a tenant.
func UsualPrefix(key string) string {
	rest, rooted := strings.CutPrefix(key, "/")
	_, rest, nested := strings.Cut(rest, "/")
	if !rooted || !nested {
		return ""
	}
	own, ownKeys := strings.CutPrefix(rest, "/")
	if segment, after, nested := strings.Cut(own, "/"); nested && (ownKeys || segment == "registry") {
		rest = after
	}
	return key[:len(key)-len(rest)]
}
