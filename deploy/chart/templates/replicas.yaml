{{- range .Values.extraArgs }}
{{- if hasPrefix "--memory-budget" . }}{{ fail "set memory, and not --memory-budget, so that the container's limit follows" }}{{ end }}
{{- end }}
{{- /* cert-manager puts the root of the whole chain into a Secret's ca.crt, so only a Secret that was made by hand can name the
clients' authority. A new authority is no default either, as it would lock out the clients of a release that is being upgraded. */}}
{{- $found := lookup "v1" "Secret" .Release.Namespace (include "spannerstore.secretName" .) }}
{{- $mayBeIssued := or .Values.tls.issuerRef .Values.tls.secretName (dig "metadata" "annotations" "cert-manager.io/certificate-name" "" $found) }}
{{- if and $mayBeIssued (not (or .Values.tls.clientCAConfigMap .Values.tls.createClientCA)) }}
{{- fail "clients need an authority of their own: set tls.clientCAConfigMap to a ConfigMap whose ca.crt is the certificate that signs theirs, and not a root above it. If there are no clients yet, tls.createClientCA=true has cert-manager make one" }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "spannerstore.metadata" . | nindent 2 }}
  {{- with .Values.googleServiceAccount }}
  annotations:
    iam.gke.io/gcp-service-account: {{ quote . }}
  {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "spannerstore.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "spannerstore.replicaLabels" . | nindent 6 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels:
        {{- include "spannerstore.replicaLabels" . | nindent 8 }}
    spec:
      {{- include "spannerstore.pod" . | nindent 6 }}
      # Longer than --shutdown-delay and --shutdown-timeout together.
      terminationGracePeriodSeconds: 40
      topologySpreadConstraints:
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "spannerstore.replicaLabels" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: spannerstore
          {{- include "spannerstore.container" . | nindent 10 }}
          args:
            - serve
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --cert-file=/tls/tls.crt
            - --key-file=/tls/tls.key
            - --trusted-ca-file=/client-ca/ca.crt
            {{- if .Values.metricsFrom }}
            # The NetworkPolicy says who can connect.
            - --insecure-metrics
            {{- end }}
            {{- if .Values.tls.revocationList }}
            - --client-crl-file=/tls/revoked.crl
            {{- end }}
            - --tenants={{ .Values.tenants }}
            - --memory-budget={{ .Values.memory }}
            - --shutdown-delay=10s
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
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
            requests: {cpu: {{ .Values.cpu | quote }}, memory: {{ .Values.memory }}}
            limits: {memory: {{ .Values.memory }}}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: client-ca, mountPath: /client-ca, readOnly: true}
            # A snapshot or a very large answer is written here before it is sent.
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tls
          secret: {secretName: {{ include "spannerstore.secretName" . | quote }}, defaultMode: 288} # 0440
        - name: client-ca
          {{- if .Values.tls.clientCAConfigMap }}
          configMap:
            name: {{ quote .Values.tls.clientCAConfigMap }}
            items: [{key: ca.crt, path: ca.crt}]
          {{- else if .Values.tls.createClientCA }}
          # The authority's key stays out of the replicas.
          secret:
            secretName: {{ include "spannerstore.clientCAName" . }}
            items: [{key: tls.crt, path: ca.crt}]
          {{- else }}
          secret:
            secretName: {{ include "spannerstore.secretName" . | quote }}
            items: [{key: ca.crt, path: ca.crt}]
          {{- end }}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "spannerstore.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "spannerstore.replicaLabels" . | nindent 4 }}
  ports:
    - {name: client, port: 2379, targetPort: client}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "spannerstore.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "spannerstore.replicaLabels" . | nindent 6 }}
