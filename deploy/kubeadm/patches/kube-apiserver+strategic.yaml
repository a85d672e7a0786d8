# Set the image to the one that you built from deploy/Dockerfile. On Compute
# Engine, keep only the image: the server then uses the machine's service account.
spec:
  containers:
    - name: kube-apiserver
      image: spannerstore:latest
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
