# Set the image to the one that you built with `make image`. On Compute
# Engine, drop the variable and the volume to use the machine's service account.
spec:
  containers:
    - name: kube-apiserver
      image: spannerstore:latest
      # Only root can read kubeadm's keys.
      securityContext:
        runAsUser: 0
      # The server outlasts an outage of Spanner, and a restart would not help it.
      livenessProbe:
        httpGet:
          path: /livez?exclude=etcd
      env:
        - name: GOOGLE_APPLICATION_CREDENTIALS
          value: /etc/kubernetes/spanner/credentials.json
      volumeMounts:
        - name: spanner-credentials
          mountPath: /etc/kubernetes/spanner
          readOnly: true
  volumes:
    - name: spanner-credentials
      hostPath:
        path: /etc/kubernetes/spanner
        type: Directory
