package stored

import (
	"encoding/json"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// components are the field managers of Kubernetes itself. k3s runs them all under its own name.
var components = strings.Fields(`kube-apiserver kube-controller-manager kube-scheduler kubelet cloud-controller-manager k3s
	clusterrole-aggregation-controller api-priority-and-fairness-config-producer-v1`)

// IsComponent reports whether a field manager is a part of Kubernetes.
func IsComponent(manager string) bool { return slices.Contains(components, manager) }

// ByCluster reports whether an entry records what the cluster did, and not a person or a tool.
func ByCluster(entry metav1.ManagedFieldsEntry) bool {
	return entry.Subresource == "status" || IsComponent(entry.Manager)
}

// FieldSet is the fields that managers have set, as a tree. It is nil where they have set none.
type FieldSet map[string]FieldSet

// FieldsOf returns the fields of some entries together.
func FieldsOf(entries ...metav1.ManagedFieldsEntry) FieldSet {
	var all FieldSet
	for _, entry := range entries {
		var set FieldSet
		if entry.FieldsV1 != nil && json.Unmarshal(entry.FieldsV1.GetRawBytes(), &set) == nil {
			all = all.add(set)
		}
	}
	return all
}

func (s FieldSet) add(other FieldSet) FieldSet {
	if s == nil {
		return other
	}
	for name, below := range other {
		s[name] = s[name].add(below)
	}
	return s
}

// Field returns the part of the set below a field.
func (s FieldSet) Field(name string) FieldSet { return s["f:"+name] }

// Managers divides the object's managedFields into the cluster's entries and those of people and tools.
func (o *Object) Managers() (cluster, people []metav1.ManagedFieldsEntry) {
	for _, entry := range o.Meta().ManagedFields {
		if ByCluster(entry) {
			cluster = append(cluster, entry)
		} else {
			people = append(people, entry)
		}
	}
	return cluster, people
}

// MadeByCluster reports whether Kubernetes made the object for its controller, or nobody else has written it.
func (o *Object) MadeByCluster() bool {
	cluster, people := o.Managers()
	if metav1.GetControllerOfNoCopy(o.Meta()) != nil && FieldsOf(cluster...).Field("metadata").Field("ownerReferences") != nil {
		return true
	}
	// It is made empty, so that no manager is recorded.
	if o.IsDefaultAccount() {
		return len(people) == 0
	}
	return len(people) == 0 && slices.ContainsFunc(cluster, func(entry metav1.ManagedFieldsEntry) bool { return entry.Subresource == "" })
}

// IsDefaultAccount reports whether the object is the ServiceAccount that Kubernetes keeps in every namespace.
func (o *Object) IsDefaultAccount() bool {
	return o.Meta().Kind == "ServiceAccount" && o.Meta().Name == "default"
}
