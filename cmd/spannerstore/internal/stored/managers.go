package stored

import (
	"encoding/json"
	"reflect"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utiljson "k8s.io/apimachinery/pkg/util/json"
)

// components are the field managers of Kubernetes itself. k3s runs them all under its own name.
var components = strings.Fields(`kube-apiserver kube-controller-manager kube-scheduler kubelet cloud-controller-manager k3s
	clusterrole-aggregation-controller api-priority-and-fairness-config-producer-v1`)

// IsComponent reports whether a field manager is a part of Kubernetes.
func IsComponent(manager string) bool { return slices.Contains(components, manager) }

// byKubernetes reports whether an entry records a status, or what a part of Kubernetes did.
func byKubernetes(entry metav1.ManagedFieldsEntry) bool {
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

// Has reports whether the set has a field, or the list that an item is in if it has that as a whole.
func (s FieldSet) Has(path Path) bool {
	for _, step := range path {
		switch {
		case step.Item == nil:
			s = s.Field(step.Name)
		case s != nil && len(s) == 0:
			return true
		default:
			s = s.item(step.Item)
		}
	}
	return s != nil
}

// item returns the part of the set below an item of a list. The set names it by some of its fields, in JSON.
func (s FieldSet) item(fields Map) FieldSet {
	for name, below := range s {
		var key Map
		matches := strings.HasPrefix(name, "k:") && utiljson.Unmarshal([]byte(name[len("k:"):]), &key) == nil
		for field, value := range key {
			matches = matches && reflect.DeepEqual(fields[field], value)
		}
		if matches {
			return below
		}
	}
	return nil
}

// IsManagedByItsController reports whether a field manager has named the object's controller, and so is that controller.
// A person can do the same with kubectl or Helm, which are never one.
func (o *Object) IsManagedByItsController(manager string) bool {
	if strings.HasPrefix(manager, "kubectl") || strings.EqualFold(manager, "helm") || metav1.GetControllerOfNoCopy(o.Meta()) == nil {
		return false
	}
	return slices.ContainsFunc(o.Meta().ManagedFields, func(entry metav1.ManagedFieldsEntry) bool {
		return entry.Manager == manager && FieldsOf(entry).Field("metadata").Field("ownerReferences") != nil
	})
}

// Managers divides the object's managedFields into the entries of the cluster and of the object's controller, and those of people and tools.
func (o *Object) Managers() (cluster, people []metav1.ManagedFieldsEntry) {
	for _, entry := range o.Meta().ManagedFields {
		if byKubernetes(entry) || o.IsManagedByItsController(entry.Manager) {
			cluster = append(cluster, entry)
		} else {
			people = append(people, entry)
		}
	}
	return cluster, people
}

// MadeByCluster reports whether Kubernetes made the object for its controller, or nobody else has written it.
func (o *Object) MadeByCluster() bool {
	entries := o.Meta().ManagedFields
	if slices.ContainsFunc(entries, func(e metav1.ManagedFieldsEntry) bool {
		return IsComponent(e.Manager) && o.IsManagedByItsController(e.Manager)
	}) {
		return true
	}
	if slices.ContainsFunc(entries, func(e metav1.ManagedFieldsEntry) bool { return !byKubernetes(e) }) {
		return false
	}
	// The default account is made empty, so that no manager is recorded.
	return o.IsDefaultAccount() || slices.ContainsFunc(entries, func(e metav1.ManagedFieldsEntry) bool { return e.Subresource == "" })
}

// MadeByController is MadeByCluster, and also true of what an operator has made for an object of its own.
func (o *Object) MadeByController() bool {
	return o.MadeByCluster() || slices.ContainsFunc(o.Meta().ManagedFields, func(e metav1.ManagedFieldsEntry) bool { return o.IsManagedByItsController(e.Manager) })
}

// IsDefaultAccount reports whether the object is the ServiceAccount that Kubernetes keeps in every namespace.
func (o *Object) IsDefaultAccount() bool {
	return o.Meta().Kind == "ServiceAccount" && o.Meta().Name == "default"
}
