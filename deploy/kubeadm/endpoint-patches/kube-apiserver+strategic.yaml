spec:
  containers:
    - name: kube-apiserver
      # The server outlasts an outage of Spanner, and a restart would not help it.
      livenessProbe:
        httpGet:
          path: /livez?exclude=etcd
