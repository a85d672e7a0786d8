# What kubeadm needs to put an unmodified kube-apiserver on the etcd endpoint. Merge it into your own
# configuration, and copy endpoint-patches/ to each control-plane node. The replicas must be running first.
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
patches:
  directory: /etc/kubernetes/patches
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
etcd:
  external:
    # Every replica, or one name that leads to all of them.
    endpoints:
      - https://spannerstore-1.example.com:2379
      - https://spannerstore-2.example.com:2379
    # `kubeadm reset` would delete these from /etc/kubernetes/pki.
    caFile: /etc/spannerstore/client/ca.crt
    certFile: /etc/spannerstore/client/apiserver.crt
    keyFile: /etc/spannerstore/client/apiserver.key
