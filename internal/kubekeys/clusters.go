package kubekeys

import (
	"bytes"
	"slices"
	"strings"
)

// builtInNamespaces are keys that every kube-apiserver creates under its prefix.
var builtInNamespaces = []string{"namespaces/default", "namespaces/kube-system"}

// namespaceStarts begin a stored Namespace, in protobuf and in JSON, and no other object.
var namespaceStarts = []string{"k8s\x00\n\x0f\n\x02v1\x12\tNamespace", `{"kind":"Namespace","apiVersion":"v1"`}

// BuiltInNamespaces returns the keys of the Namespaces that every cluster with this prefix would have.
func BuiltInNamespaces(prefix string) (keys []string) {
	for _, namespace := range builtInNamespaces {
		keys = append(keys, prefix+namespace)
	}
	return keys
}

// ClusterByKey returns the prefix of which key would be one of the BuiltInNamespaces, or "".
func ClusterByKey(key string) string {
	for _, namespace := range builtInNamespaces {
		if prefix, found := strings.CutSuffix(key, namespace); found && strings.HasSuffix(prefix, "/") {
			return prefix
		}
	}
	return ""
}

// ClusterByNamespace returns the prefix of the cluster whose Namespace a row is, or "". The key
// alone proves nothing, as a ConfigMap in a namespace "namespaces" has one like it.
func ClusterByNamespace(key string, value []byte) string {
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
	return within && strings.Contains(group, ".")
}
