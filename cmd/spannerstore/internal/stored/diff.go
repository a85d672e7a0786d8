package stored

import (
	"slices"
	"strings"

	"github.com/pmezard/go-difflib/difflib"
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
	if !showSecrets && (isSecret(sides[0]) || isSecret(sides[1])) {
		hideValues(sides[0], sides[1])
	}
	var lines [2][]string
	for i, side := range sides {
		if side == nil {
			continue
		}
		text, err := MarshalYAML(side)
		if err != nil {
			return "", err
		}
		lines[i] = slices.Collect(strings.Lines(string(text)))
	}
	return difflib.GetUnifiedDiffString(difflib.UnifiedDiff{A: lines[0], B: lines[1], Context: 3})
}
