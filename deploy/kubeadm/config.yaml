# What kubeadm needs to put kube-apiserver on Spanner. Merge it into your own
# configuration, and copy patches/ to each control-plane node.
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
nodeRegistration:
  ignorePreflightErrors: [ExternalEtcdVersion]
patches:
  directory: /etc/kubernetes/patches
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.37.3
# No such etcd exists. Unless one is named, `kubeadm join` and `kubeadm upgrade`
# look for etcd's pods, and fail.
etcd:
  external:
    endpoints: ["http://127.0.0.1:1"]
apiServer:
  extraArgs:
    - {name: storage-backend, value: spanner}
    - {name: spanner-database, value: projects/PROJECT/instances/INSTANCE/databases/DATABASE}
    # kubeadm sets these from the section above, and the server refuses them
    # unless they are empty. A patch could remove them only by their position.
    - {name: etcd-servers, value: ""}
    - {name: etcd-cafile, value: ""}
    - {name: etcd-certfile, value: ""}
    - {name: etcd-keyfile, value: ""}
