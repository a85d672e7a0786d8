package rules

import (
	"maps"
	"slices"
	"strings"

	"k8s.io/client-go/kubernetes/scheme"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// Some fields are valid only in certain combinations, as a Service's type and its node ports are.
// An undo mixes fields from two times, so it can make a combination that no apiserver has accepted.

// faults has every way in which some fields can be invalid together, and says whether they are.
type faults map[string]bool

// fieldGroup is a map whose fields depend on each other.
type fieldGroup struct {
	path   stored.Path
	faults func(stored.Map) faults
	// only tells which of the map's fields take part. If it is nil, all do.
	only func(stored.Path) bool
}

var (
	workloadGroup = fieldGroup{faults: workloadFaults, only: affectsMounts}
	// specGroups has the groups that are an object's spec, by its kind.
	specGroups = map[string]fieldGroup{
		"Service":                 {faults: serviceFaults, only: func(field stored.Path) bool { return !field.StartsWith("spec", "selector") }},
		"HorizontalPodAutoscaler": {faults: autoscalerFaults},
		"PodDisruptionBudget":     {faults: disruptionBudgetFaults},
		"CronJob":                 workloadGroup,
		"DaemonSet":               workloadGroup,
		"Deployment":              workloadGroup,
		"ReplicaSet":              workloadGroup,
		"ReplicationController":   workloadGroup,
		"StatefulSet":             workloadGroup,
	}
	// faultsByName has the groups further down, by the name of their field. A list's name stands for each of its items.
	faultsByName = map[string]func(stored.Map) faults{
		"env":             variableFaults,
		"valueFrom":       variableSourceFaults,
		"volumes":         volumeFaults,
		"resources":       resourceFaults,
		"securityContext": securityFaults,
		"livenessProbe":   handlerFaults,
		"readinessProbe":  handlerFaults,
		"startupProbe":    handlerFaults,
		"postStart":       handlerFaults,
		"preStop":         handlerFaults,
	}
)

// groupsOf returns the groups that a field of an object belongs to, the smallest first.
func groupsOf(object *stored.Object, field stored.Path) (groups []fieldGroup) {
	for end := len(field) - 1; end > 0; end-- {
		group := groupAt(object, field[:end])
		group.path = field[:end]
		if group.faults != nil && group.has(field) {
			groups = append(groups, group)
		}
	}
	return groups
}

// groupAt returns a group with no faults if the map at a path is not one.
func groupAt(object *stored.Object, path stored.Path) fieldGroup {
	last := path[len(path)-1]
	if last.Item != nil {
		last = path[len(path)-2]
	}
	switch {
	case strings.HasSuffix(strings.ToLower(last.Name), "strategy"):
		return fieldGroup{faults: strategyFaults}
	case !scheme.Scheme.Recognizes(object.Meta().GroupVersionKind()):
		// In a custom resource, the other names can mean anything.
		return fieldGroup{}
	case len(path) == 1 && last.Name == "spec":
		return specGroups[object.Meta().Kind]
	default:
		return fieldGroup{faults: faultsByName[last.Name]}
	}
}

func (g fieldGroup) has(field stored.Path) bool {
	return len(field) > len(g.path) && g.path.Overlaps(field) && (g.only == nil || g.only(field))
}

// newFault returns a fault that the group has in after and not in before, or "".
func (g fieldGroup) newFault(before, after stored.Map) string {
	had, has := g.faultsIn(before), g.faultsIn(after)
	for _, fault := range slices.Sorted(maps.Keys(has)) {
		if has[fault] && !had[fault] {
			return fault
		}
	}
	return ""
}

func (g fieldGroup) faultsIn(object stored.Map) faults {
	if fields, present := g.path.In(object).(stored.Map); present {
		return g.faults(fields)
	}
	return nil
}
