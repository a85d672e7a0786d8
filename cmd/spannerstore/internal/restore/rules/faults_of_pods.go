package rules

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// podOf takes a workload's spec.
func podOf(spec stored.Map) corev1.PodSpec {
	if job := stored.Field[stored.Map](spec, "jobTemplate", "spec"); job != nil {
		spec = job
	}
	return typed[corev1.PodSpec](stored.Field[stored.Map](spec, "template", "spec"))
}

func mountFaults(spec stored.Map) faults {
	pod, volumes := podOf(spec), sets.New[string]()
	for _, volume := range pod.Volumes {
		volumes.Insert(volume.Name)
	}
	for _, claim := range stored.Items(spec, "volumeClaimTemplates") {
		volumes.Insert(stored.Field[string](claim, "metadata", "name"))
	}
	found := faults{"there would be no container": len(pod.Containers) == 0}
	names := sets.New[string]()
	for _, container := range slices.Concat(pod.InitContainers, pod.Containers) {
		found["two containers would be named "+container.Name] = names.Has(container.Name)
		names.Insert(container.Name)
		paths := sets.New[string]()
		for _, mount := range container.VolumeMounts {
			found["the mounted volume "+mount.Name+" would be missing"] = !volumes.Has(mount.Name)
			found[container.Name+" would have two mounts at "+mount.MountPath] = paths.Has(mount.MountPath)
			paths.Insert(mount.MountPath)
		}
	}
	return found
}

func shutdownFaults(spec stored.Map) faults {
	pod, found := podOf(spec), faults{}
	grace := ptr.Deref(pod.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds)
	outlasts := func(hook *corev1.LifecycleHandler) bool {
		return hook != nil && hook.Sleep != nil && hook.Sleep.Seconds > grace
	}
	for _, container := range slices.Concat(pod.InitContainers, pod.Containers) {
		hooks := ptr.Deref(container.Lifecycle, corev1.Lifecycle{})
		found["a hook of "+container.Name+" would sleep for longer than terminationGracePeriodSeconds"] = outlasts(hooks.PreStop) || outlasts(hooks.PostStart)
	}
	return found
}

func initContainerFaults(spec stored.Map) faults {
	found := faults{}
	for _, container := range podOf(spec).InitContainers {
		isSidecar := ptr.Deref(container.RestartPolicy, "") == corev1.ContainerRestartPolicyAlways
		isProbed := cmp.Or(container.LivenessProbe, container.ReadinessProbe, container.StartupProbe) != nil
		found[container.Name+" would have a probe or a hook without restartPolicy: Always"] = !isSidecar && (isProbed || container.Lifecycle != nil)
	}
	return found
}

func dnsFaults(spec stored.Map) faults {
	pod := podOf(spec)
	servers := ptr.Deref(pod.DNSConfig, corev1.PodDNSConfig{}).Nameservers
	return faults{"dnsPolicy: None would have no nameserver": pod.DNSPolicy == corev1.DNSNone && len(servers) == 0}
}

func hostFaults(spec stored.Map) faults {
	pod := podOf(spec)
	found := faults{
		"hostPID and shareProcessNamespace would both be set":  pod.HostPID && ptr.Deref(pod.ShareProcessNamespace, false),
		"hostUsers: false would not fit the host's namespaces": !ptr.Deref(pod.HostUsers, true) && (pod.HostNetwork || pod.HostPID || pod.HostIPC),
	}
	for _, container := range pod.Containers {
		isMapped := slices.ContainsFunc(container.Ports, func(port corev1.ContainerPort) bool { return port.HostPort != 0 && port.HostPort != port.ContainerPort })
		found["a hostPort of "+container.Name+" would not fit hostNetwork"] = pod.HostNetwork && isMapped
	}
	return found
}

func tolerationFaults(toleration stored.Map) faults {
	takesAnyValue := toleration["operator"] == string(corev1.TolerationOpExists)
	evicts := toleration["effect"] == string(corev1.TaintEffectNoExecute)
	return faults{
		"value would not fit the operator":           takesAnyValue && toleration["value"] != nil,
		"tolerationSeconds would not fit the effect": !evicts && toleration["tolerationSeconds"] != nil,
	}
}

func subPathFaults(mount stored.Map) faults {
	return faults{"subPath and subPathExpr would both be set": mount["subPath"] != nil && mount["subPathExpr"] != nil}
}

func profileFaults(profile stored.Map) faults {
	isLocal := profile["type"] == string(corev1.SeccompProfileTypeLocalhost)
	return faults{"localhostProfile would not fit the type": isLocal != (profile["localhostProfile"] != nil)}
}

func volumeFaults(volume stored.Map) faults {
	return faults{"the volume would not have exactly one source": len(without(volume, "name")) != 1}
}

func variableFaults(variable stored.Map) faults {
	return faults{"value and valueFrom would both be set": variable["value"] != nil && variable["valueFrom"] != nil}
}

func variableSourceFaults(source stored.Map) faults {
	return faults{"valueFrom would not have exactly one source": len(source) != 1}
}

func handlerFaults(fields stored.Map) faults {
	handlers := sets.KeySet(fields).Intersection(sets.New("exec", "httpGet", "tcpSocket", "grpc", "sleep"))
	return faults{"there would not be exactly one handler": handlers.Len() != 1}
}

func resourceFaults(fields stored.Map) faults {
	resources, found := typed[corev1.ResourceRequirements](fields), faults{}
	for name, limit := range resources.Limits {
		found["the request for "+string(name)+" would be above its limit"] = limit.Cmp(resources.Requests[name]) < 0
	}
	return found
}

func securityFaults(fields stored.Map) faults {
	security := typed[corev1.SecurityContext](fields)
	confined := !ptr.Deref(security.AllowPrivilegeEscalation, true)
	added := ptr.Deref(security.Capabilities, corev1.Capabilities{}).Add
	return faults{
		"privileged would not fit allowPrivilegeEscalation":    confined && ptr.Deref(security.Privileged, false),
		"CAP_SYS_ADMIN would not fit allowPrivilegeEscalation": confined && slices.Contains(added, "CAP_SYS_ADMIN"),
	}
}
