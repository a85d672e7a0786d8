---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# A test node has no cgroup controllers, may not lower an OOM score, and shares the host's disk.
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: [none]
oomScoreAdj: 0
evictionHard: {nodefs.available: "0%"}
imageGCHighThresholdPercent: 100
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
# Any other number would resize the host's table.
conntrack: {maxPerCore: 0}
