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
func isSecret(fields map[string]any) bool {
	object := unstructured.Unstructured{Object: fields}
	if object.GetAPIVersion() != "v1" {
		return false
	}
	return object.GetKind() == "Secret" || object.GetKind() == "ConfigMap" && recordName.MatchString(object.GetName())
}

// hideValues leaves of two versions of a Secret only which values differ.
func hideValues(before, after map[string]any) {
	hide(mapAt(before, "data"), mapAt(after, "data"), func(string, any) bool { return true })
	hide(mapAt(before, "stringData"), mapAt(after, "stringData"), func(string, any) bool { return true })
	// kubectl apply, and tools like it, keep a copy of the whole Secret in an annotation.
	hide(mapAt(before, "metadata", "annotations"), mapAt(after, "metadata", "annotations"), func(name string, value any) bool {
		text, _ := value.(string)
		return name == corev1.LastAppliedConfigAnnotation || strings.Contains(text, `"data"`) || strings.Contains(text, `"stringData"`)
	})
}

func hide(before, after map[string]any, secret func(name string, value any) bool) {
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

func mapAt(object map[string]any, path ...string) map[string]any {
	field, _, _ := unstructured.NestedFieldNoCopy(object, path...) // Another type counts as absent.
	found, _ := field.(map[string]any)
	return found
}
