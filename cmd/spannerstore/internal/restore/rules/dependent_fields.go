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
	// workloadGroups are apart, so that a fault of one leaves the others' fields free to be undone.
	workloadGroups = []fieldGroup{
		{faults: mountFaults, only: inPod("volumes", "volumeMounts")},
		{faults: shutdownFaults, only: inPod("terminationGracePeriodSeconds", "lifecycle")},
		{faults: initContainerFaults, only: inPod("restartPolicy", "lifecycle", "livenessProbe", "readinessProbe", "startupProbe")},
		{faults: dnsFaults, only: among("dnsPolicy", "dnsConfig")},
		{faults: hostFaults, only: inPod("hostNetwork", "hostPID", "hostIPC", "hostUsers", "shareProcessNamespace", "ports")},
		{faults: deadlineFaults, only: among("progressDeadlineSeconds", "minReadySeconds")},
	}
	// specGroups has the groups that are an object's spec, by its kind.
	specGroups = map[string][]fieldGroup{
		"Service":                 {{faults: serviceFaults, only: func(field stored.Path) bool { return !field.StartsWith("spec", "selector") }}},
		"HorizontalPodAutoscaler": {{faults: autoscalerFaults}},
		"PodDisruptionBudget":     {{faults: disruptionBudgetFaults}},
		"CronJob":                 workloadGroups,
		"DaemonSet":               workloadGroups,
		"Deployment":              workloadGroups,
		"ReplicaSet":              workloadGroups,
		"ReplicationController":   workloadGroups,
		"StatefulSet":             workloadGroups,
	}
	// faultsByName has the groups further down, by the name of their field. A list's name stands for each of its items.
	faultsByName = map[string]func(stored.Map) faults{
		"env":             variableFaults,
		"valueFrom":       variableSourceFaults,
		"volumes":         volumeFaults,
		"volumeMounts":    subPathFaults,
		"tolerations":     tolerationFaults,
		"port":            backendPortFaults,
		"seccompProfile":  profileFaults,
		"appArmorProfile": profileFaults,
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
		for _, group := range groupsAt(object, field[:end]) {
			if group.path = field[:end]; group.faults != nil && group.has(field) {
				groups = append(groups, group)
			}
		}
	}
	return groups
}

func groupsAt(object *stored.Object, path stored.Path) []fieldGroup {
	last := path[len(path)-1]
	if last.Item != nil {
		last = path[len(path)-2]
	}
	switch {
	case strings.HasSuffix(strings.ToLower(last.Name), "strategy"):
		return []fieldGroup{{faults: strategyFaults}}
	case !scheme.Scheme.Recognizes(object.Meta().GroupVersionKind()):
		// In a custom resource, the other names can mean anything.
		return nil
	case len(path) == 1 && last.Name == "spec":
		return specGroups[object.Meta().Kind]
	default:
		return []fieldGroup{{faults: faultsByName[last.Name]}}
	}
}

// among matches the fields that have one of some names, and all below them.
func among(names ...string) func(stored.Path) bool {
	return func(field stored.Path) bool {
		return slices.ContainsFunc(field, func(step stored.Step) bool { return slices.Contains(names, step.Name) })
	}
}

// inPod also matches whole containers, as they have such fields.
func inPod(names ...string) func(stored.Path) bool {
	named, isContainers := among(names...), among("containers", "initContainers")
	const listAndItem = 2
	return func(field stored.Path) bool {
		inContainer := isContainers(field[:max(0, len(field)-listAndItem)])
		return named(field) || isContainers(field) && !inContainer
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
