# A service with a sidecar, probes, limits and the usual configuration. NAME is replaced.
metadata:
  name: NAME
  labels: {app: NAME}
spec:
  selector:
    matchLabels: {app: NAME}
  template:
    metadata:
      labels: {app: NAME, version: v1, team: payments, tier: backend, environment: production}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
        example.com/config-checksum: 6b1f0c7e92d4a3588e07c1b5f4a9d2e3c60b8f17a45d9e02b3c7f8a1d6e4095c
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: images.example.com/payments/NAME@sha256:3f9a1c5e7b20d48e6a95c0f1b7d3e2a48c6f05b9d1e7a3c2f84b60d5e9a17c43
          args: [--listen=:8080, --metrics=:9090, --config=/etc/server/config.yaml, --log-format=json]
          ports: [{name: http, containerPort: 8080}, {name: metrics, containerPort: 9090}]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: DATABASE_PASSWORD, valueFrom: {secretKeyRef: {name: NAME, key: password}}}
            - {name: DATABASE_URL, value: "postgres://payments@db.payments.svc:5432/ledger?sslmode=verify-full"}
            - {name: TRACES_ENDPOINT, value: "http://collector.observability.svc:4317"}
            - {name: GOMEMLIMIT, value: 450MiB}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 512Mi}
          readinessProbe: {httpGet: {path: /readyz, port: http}}
          livenessProbe: {httpGet: {path: /livez, port: http}, initialDelaySeconds: 10}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: config, mountPath: /etc/server, readOnly: true}, {name: scratch, mountPath: /tmp}]
        - name: proxy
          image: images.example.com/platform/proxy:v1.31.2
          args: [--upstream=127.0.0.1:8080, --drain-time=20s]
          ports: [{name: https, containerPort: 8443}]
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 128Mi}
          readinessProbe: {tcpSocket: {port: https}}
          volumeMounts: [{name: certificate, mountPath: /etc/proxy/tls, readOnly: true}]
      volumes:
        - {name: config, configMap: {name: NAME}}
        - {name: certificate, secret: {secretName: NAME-tls}}
        - {name: scratch, emptyDir: {}}
