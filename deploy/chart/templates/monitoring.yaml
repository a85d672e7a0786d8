{{- if .Values.monitoring.enabled }}
{{- if not .Values.metricsFrom }}{{ fail "monitoring.enabled needs metricsFrom, to say which pods are Prometheus" }}{{ end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "spannerstore.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "spannerstore.replicaLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "spannerstore.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- with .Values.metricsFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "spannerstore.metadata" $ | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "spannerstore.replicaLabels" $ | nindent 6 }}
  ingress:
    - ports: [{port: client}]
    - ports: [{port: metrics}]
      from: {{ toJson . }}
{{- end }}
