package rules

import (
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// Some fields are valid only in certain combinations, as a Service's type and its node ports are.
// An undo mixes fields from two times, so it can make a combination that no apiserver has accepted.

// fieldGroup is a map whose fields depend on each other.
type fieldGroup struct {
	path stored.Path
	// faults has every way in which such a map can be invalid, and says whether this one is.
	faults func(stored.Map) map[string]bool
}

// groupOf returns the group that a field of an object belongs to, if any.
func groupOf(object *stored.Object, field stored.Path) (fieldGroup, bool) {
	isService := object.Meta().APIVersion == "v1" && object.Meta().Kind == "Service"
	if isService && field.StartsWith("spec") && !field.StartsWith("spec", "selector") {
		return fieldGroup{field[:1], serviceFaults}, true
	}
	at := slices.IndexFunc(field, func(step stored.Step) bool { return strings.HasSuffix(strings.ToLower(step.Name), "strategy") })
	return fieldGroup{field[:at+1], strategyFaults}, at >= 0
}

// newFault returns a fault that the group has in after and not in before, or "".
func (g fieldGroup) newFault(before, after stored.Map) string {
	oldFields, _ := g.path.In(before).(stored.Map)
	newFields, _ := g.path.In(after).(stored.Map)
	had, has := g.faults(oldFields), g.faults(newFields)
	for _, fault := range slices.Sorted(maps.Keys(has)) {
		if has[fault] && !had[fault] {
			return fault
		}
	}
	return ""
}

func strategyFaults(strategy stored.Map) map[string]bool {
	name := stored.Field[string](strategy, "type")
	rolls := name == "" || name == string(appsv1.RollingUpdateDeploymentStrategyType)
	return map[string]bool{"rollingUpdate would not fit the type": !rolls && strategy["rollingUpdate"] != nil}
}

func serviceFaults(fields stored.Map) map[string]bool {
	var spec corev1.ServiceSpec
	_ = runtime.DefaultUnstructuredConverter.FromUnstructured(fields, &spec) // They were decoded from this type.
	balanced := spec.Type == corev1.ServiceTypeLoadBalancer
	onNodes := balanced || spec.Type == corev1.ServiceTypeNodePort
	alias := spec.Type == corev1.ServiceTypeExternalName
	headless := spec.ClusterIP == corev1.ClusterIPNone
	external := onNodes || !alias && len(spec.ExternalIPs) > 0
	local := spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal
	allocates := onNodes && (spec.AllocateLoadBalancerNodePorts == nil || *spec.AllocateLoadBalancerNodePorts)
	forBalancer := spec.AllocateLoadBalancerNodePorts != nil || spec.LoadBalancerClass != nil || len(spec.LoadBalancerSourceRanges) > 0
	forAddress := spec.ClusterIP != "" || len(spec.IPFamilies) > 0 || spec.IPFamilyPolicy != nil
	hasNodePort := slices.ContainsFunc(spec.Ports, func(port corev1.ServicePort) bool { return port.NodePort != 0 })
	lacksNodePort := slices.ContainsFunc(spec.Ports, func(port corev1.ServicePort) bool { return port.NodePort == 0 })
	lacksName := slices.ContainsFunc(spec.Ports, func(port corev1.ServicePort) bool { return port.Name == "" })
	return map[string]bool{
		"a node port would not fit the type":                                   hasNodePort && !onNodes,
		"a port would lack the node port that the type needs":                  lacksNodePort && allocates,
		"a load balancer's settings would not fit the type":                    forBalancer && !balanced,
		"externalTrafficPolicy would not fit the type":                         spec.ExternalTrafficPolicy != "" && !external,
		"healthCheckNodePort would not fit the type and externalTrafficPolicy": (spec.HealthCheckNodePort != 0) != (balanced && local),
		"the cluster IP would not fit the type":                                forAddress == alias || headless && onNodes,
		"externalName would be missing":                                        alias && spec.ExternalName == "",
		"there would be no port":                                               len(spec.Ports) == 0 && !alias && !headless,
		"one of several ports would have no name":                              lacksName && len(spec.Ports) > 1,
		"two ports would be the same":                                          repeatsPort(spec.Ports),
	}
}

func repeatsPort(ports []corev1.ServicePort) bool {
	for i, port := range ports {
		if slices.ContainsFunc(ports[:i], func(other corev1.ServicePort) bool {
			return port.Protocol == other.Protocol && (port.Port == other.Port || port.NodePort != 0 && port.NodePort == other.NodePort)
		}) {
			return true
		}
	}
	return false
}
