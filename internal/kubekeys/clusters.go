package kubekeys

import (
	"bytes"
	"slices"
	"strings"
)

// apiserverService is the key of the Service "kubernetes". No other object's key can end like it, so it
// shows a cluster even if every value is encrypted.
const apiserverService = "services/specs/default/kubernetes"

// builtInKeys are some that every kube-apiserver creates under its prefix.
var builtInKeys = []string{"namespaces/default", "namespaces/kube-system", apiserverService}

// namespaceStarts begin a stored Namespace, in protobuf and in JSON, and no other object.
var namespaceStarts = []string{"k8s\x00\n\x0f\n\x02v1\x12\tNamespace", `{"kind":"Namespace","apiVersion":"v1"`}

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

// ClusterProvenBy returns the prefix of the cluster whose Namespace or Service "kubernetes" a row is, or "". A
// Namespace's key alone proves nothing, as a ConfigMap in a namespace "namespaces" has one like it.
func ClusterProvenBy(key string, value []byte) string {
	if strings.HasSuffix(key, apiserverService) {
		return ClusterByKey(key)
	}
	directory, _ := cutLastSegment(key)
	prefix, found := strings.CutSuffix(directory, "/namespaces")
	if found && slices.ContainsFunc(namespaceStarts, func(start string) bool { return bytes.HasPrefix(value, []byte(start)) }) {
		return prefix + "/"
	}
	return ""
}

// IsGroupIn reports whether prefix is where a cluster keeps an API group, such as /registry/wardle.example.com/.
// That is the usual --etcd-prefix of an aggregated apiserver.
func IsGroupIn(cluster, prefix string) bool {
	rest, within := strings.CutPrefix(prefix, cluster)
	group, _, _ := strings.Cut(rest, "/")
	return within && cluster != "/" && strings.Contains(group, ".")
}
