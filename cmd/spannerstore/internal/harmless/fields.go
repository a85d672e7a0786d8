package harmless

import (
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// fields are a part of an unstructured object.
type fields = map[string]any

// fieldsAt returns the map at a path, not a copy. It is nil if there is none.
func fieldsAt(in fields, path ...string) fields {
	for _, name := range path {
		in, _ = in[name].(fields)
	}
	return in
}

// itemsOf returns the maps in a list, not copies.
func itemsOf(in fields, name string) (items []fields) {
	list, _ := in[name].([]any)
	for _, entry := range list {
		if item, isMap := entry.(fields); isMap {
			items = append(items, item)
		}
	}
	return items
}

// specOf returns an object's spec, which it adds if need be.
func specOf(u *unstructured.Unstructured) fields {
	if fieldsAt(u.Object, "spec") == nil {
		u.Object["spec"] = fields{}
	}
	return fieldsAt(u.Object, "spec")
}

func removeAnnotations(u *unstructured.Unstructured, matches func(name string) bool) {
	maps.DeleteFunc(fieldsAt(u.Object, "metadata", "annotations"), func(name string, _ any) bool { return matches(name) })
}

// removeFinalizers spares the garbage collector's too.
func removeFinalizers(u *unstructured.Unstructured, spared ...string) {
	spared = append(spared, metav1.FinalizerOrphanDependents, metav1.FinalizerDeleteDependents)
	left := slices.DeleteFunc(u.GetFinalizers(), func(name string) bool { return !slices.Contains(spared, name) })
	if len(left) == 0 {
		left = nil
	}
	u.SetFinalizers(left)
}
