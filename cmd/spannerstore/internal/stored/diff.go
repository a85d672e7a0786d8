package stored

import (
	"reflect"
	"slices"
	"strings"

	"github.com/pmezard/go-difflib/difflib"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"
)

// Diff compares two objects as YAML. Nil stands for an object that does not exist.
func Diff(before, after *Object, showSecrets bool) (string, error) {
	var sides [2]map[string]any
	for i, side := range []*Object{before, after} {
		if side == nil {
			continue
		}
		object, err := Decode(side.Value)
		if err != nil {
			return "", err
		}
		// As in kubectl diff: they repeat each change at greater length.
		object.SetManagedFields(nil)
		sides[i] = object.Object
	}
	if !showSecrets && (isSecret(before) || isSecret(after)) {
		hideValues(sides[0], sides[1])
	}
	var lines [2][]string
	for i, side := range sides {
		if side == nil {
			continue
		}
		text, err := yaml.Marshal(side)
		if err != nil {
			return "", err
		}
		lines[i] = slices.Collect(strings.Lines(string(text)))
	}
	return difflib.GetUnifiedDiffString(difflib.UnifiedDiff{A: lines[0], B: lines[1], Context: 3})
}

func isSecret(object *Object) bool {
	return object.Meta().Kind == "Secret" && object.Meta().APIVersion == "v1"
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
