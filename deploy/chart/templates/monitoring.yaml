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
    {{- if .Values.exports.schedule }}
    {{- $job := printf "{namespace=%q,cronjob=%q}" .Release.Namespace (include "spannerstore.name" .) }}
    - name: spannerstore-exports
      rules:
        # A job that has never succeeded counts from its creation. One that is not seen at all fires too.
        - alert: SpannerstoreExportTooOld
          expr: >-
            time() - (max(kube_cronjob_status_last_successful_time{{ $job }}) or max(kube_cronjob_created{{ $job }}))
            > {{ .Values.exports.maxAgeHours | default 26 }} * 3600
            or absent(kube_cronjob_created{{ $job }})
          for: 15m
          labels: {severity: critical}
          annotations:
            summary: "No export of {{ .Values.database }} is known to have succeeded in {{ .Values.exports.maxAgeHours | default 26 }} hours."
    {{- end }}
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
