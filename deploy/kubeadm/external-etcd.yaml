# What kubeadm needs to put an unmodified kube-apiserver on the etcd endpoint.
# Merge it into your own configuration. The replicas must be running first.
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
etcd:
  external:
    # Every replica, or one name that leads to all of them.
    endpoints:
      - https://spannerstore-1.example.com:2379
      - https://spannerstore-2.example.com:2379
    caFile: /etc/kubernetes/pki/etcd/ca.crt
    certFile: /etc/kubernetes/pki/apiserver-etcd-client.crt
    keyFile: /etc/kubernetes/pki/apiserver-etcd-client.key
# If the replicas run with --tenants, name the client certificate's common name:
# apiServer:
#   extraArgs:
#     - {name: etcd-prefix, value: /NAME}
