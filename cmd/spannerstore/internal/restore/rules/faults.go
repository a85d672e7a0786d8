package rules

import (
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// Kubernetes' own validation is in k8s.io/kubernetes, which this module must not require.
// These are the checks of it that a mix of two valid objects is likely to fail.

// typed converts fields back to the type that they were decoded from.
func typed[Type corev1.ServiceSpec | corev1.PodSpec | corev1.ResourceRequirements | corev1.SecurityContext](fields stored.Map) (converted Type) {
	_ = runtime.DefaultUnstructuredConverter.FromUnstructured(fields, &converted)
	return converted
}

func strategyFaults(strategy stored.Map) faults {
	name := stored.Field[string](strategy, "type")
	rolls := name == "" || name == string(appsv1.RollingUpdateDeploymentStrategyType)
	isZero := func(limit string) bool {
		return slices.Contains([]string{"0", "0%"}, fmt.Sprint(stored.Field[stored.Map](strategy, "rollingUpdate")[limit]))
	}
	return faults{
		"rollingUpdate would not fit the type":        !rolls && strategy["rollingUpdate"] != nil,
		"maxSurge and maxUnavailable would both be 0": isZero("maxSurge") && isZero("maxUnavailable"),
	}
}

func autoscalerFaults(spec stored.Map) faults {
	return faults{"minReplicas would be above maxReplicas": stored.Field[int64](spec, "minReplicas") > stored.Field[int64](spec, "maxReplicas")}
}

func disruptionBudgetFaults(spec stored.Map) faults {
	return faults{"minAvailable and maxUnavailable would both be set": spec["minAvailable"] != nil && spec["maxUnavailable"] != nil}
}

func deadlineFaults(spec stored.Map) faults {
	tooShort := spec["progressDeadlineSeconds"] != nil && stored.Field[int64](spec, "progressDeadlineSeconds") <= stored.Field[int64](spec, "minReadySeconds")
	return faults{"progressDeadlineSeconds would not be above minReadySeconds": tooShort}
}

func backendPortFaults(port stored.Map) faults {
	return faults{"the port would not have either a name or a number": (port["name"] == nil) == (port["number"] == nil)}
}

func serviceFaults(fields stored.Map) faults {
	spec := typed[corev1.ServiceSpec](fields)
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
	return faults{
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
