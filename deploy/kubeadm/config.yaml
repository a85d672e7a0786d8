# What kubeadm needs to put kube-apiserver on Spanner. Merge it into your own
# configuration, and copy patches/ to each control-plane node.
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
skipPhases: [etcd]
patches:
  directory: /etc/kubernetes/patches
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.37.2
apiServer:
  extraArgs:
    - {name: storage-backend, value: spanner}
    - {name: spanner-database, value: projects/PROJECT/instances/INSTANCE/databases/DATABASE}
    # kubeadm always sets these, and the server refuses them unless they are
    # empty. A patch could remove them only by their position.
    - {name: etcd-servers, value: ""}
    - {name: etcd-cafile, value: ""}
    - {name: etcd-certfile, value: ""}
    - {name: etcd-keyfile, value: ""}
