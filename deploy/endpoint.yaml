# Replicas of the etcd endpoint, for control planes that another cluster hosts.
# They cannot run in a cluster whose own state they serve.
#
# Build the image from deploy/Dockerfile. Give the service account the role
# roles/spanner.databaseUser on the database. The Secret spannerstore-tls holds
# tls.crt and tls.key for the Service's name, and ca.crt for the clients.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: spannerstore
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: spannerstore
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: spannerstore}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: spannerstore}
    spec:
      serviceAccountName: spannerstore
      # Longer than --shutdown-delay and --shutdown-timeout together.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: spannerstore}
      containers:
        - name: spannerstore
          image: REGISTRY/spannerstore:VERSION
          command:
            - spannerstore
            - serve
            - --database=projects/PROJECT/instances/INSTANCE/databases/DATABASE
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --cert-file=/tls/tls.crt
            - --key-file=/tls/tls.key
            - --trusted-ca-file=/tls/ca.crt
            - --tenants
            - --shutdown-delay=10s
          ports:
            - {name: client, containerPort: 2379}
            - {name: metrics, containerPort: 2381}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 6
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            # A snapshot is written here before it is sent.
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tls
          secret: {secretName: spannerstore-tls, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: spannerstore
spec:
  selector: {app.kubernetes.io/name: spannerstore}
  ports:
    - {name: client, port: 2379, targetPort: client}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: spannerstore
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: spannerstore}
