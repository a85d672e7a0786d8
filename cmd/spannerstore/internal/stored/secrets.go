package stored

import (
	"reflect"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// HideSecrets replaces the values of a Secret with stars, and reports whether the object is one.
func HideSecrets(object *unstructured.Unstructured) bool {
	if !isSecret(object.Object) {
		return false
	}
	hideValues(object.Object, nil)
	return true
}

// isSecret counts a ConfigMap in which Helm records a release, as that has the release's Secrets in it.
func isSecret(fields Map) bool {
	object := unstructured.Unstructured{Object: fields}
	if object.GetAPIVersion() != "v1" {
		return false
	}
	return object.GetKind() == "Secret" || object.GetKind() == "ConfigMap" && recordName.MatchString(object.GetName())
}

// hideValues puts stars in two versions of a Secret. They still show which values differ.
func hideValues(before, after Map) {
	hide(Field[Map](before, "data"), Field[Map](after, "data"), func(string, any) bool { return true })
	hide(Field[Map](before, "stringData"), Field[Map](after, "stringData"), func(string, any) bool { return true })
	// kubectl apply, and tools like it, keep a copy of the whole Secret in an annotation.
	hide(Field[Map](before, "metadata", "annotations"), Field[Map](after, "metadata", "annotations"), func(name string, value any) bool {
		text, _ := value.(string)
		return name == corev1.LastAppliedConfigAnnotation || strings.Contains(text, `"data"`) || strings.Contains(text, `"stringData"`)
	})
}

func hide(before, after Map, secret func(name string, value any) bool) {
	for name, old := range before {
		current, kept := after[name]
		switch {
		case !secret(name, old) && !secret(name, current):
		case !kept:
			before[name] = "***"
		case reflect.DeepEqual(old, current):
			before[name], after[name] = "***", "***"
		default:
			before[name], after[name] = "*** (before)", "*** (after)"
		}
	}
	for name, current := range after {
		if _, existed := before[name]; !existed && secret(name, current) {
			after[name] = "***"
		}
	}
}
