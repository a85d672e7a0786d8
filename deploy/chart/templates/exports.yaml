{{- with .Values.exports.schedule }}
{{- if not $.Values.exports.volume }}{{ fail "exports.schedule needs exports.volume" }}{{ end }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "spannerstore.metadata" $ | nindent 2 }}
spec:
  schedule: {{ quote . }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels:
            {{- include "spannerstore.labels" $ | nindent 12 }}
            app.kubernetes.io/component: export
          annotations: {{ toJson $.Values.exports.podAnnotations }}
        spec:
          {{- include "spannerstore.pod" $ | nindent 10 }}
          restartPolicy: Never
          containers:
            - name: export
              {{- include "spannerstore.container" $ | nindent 14 }}
                - name: JOB
                  valueFrom:
                    fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
              args:
                - export
                {{- if $.Values.tenants }}
                - --each-tenant
                - --gzip
                - /exports/$(JOB)
                {{- else }}
                - /exports/$(JOB).db.gz
                {{- end }}
                {{- range $.Values.extraArgs }}
                {{- /* The connection is the replicas'. */}}
                {{- if regexMatch "^--spanner-(endpoint|omni|plain-text)" . }}
                - {{ quote . }}
                {{- end }}
                {{- end }}
              volumeMounts:
                - {name: exports, mountPath: /exports}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: exports
              {{- toYaml $.Values.exports.volume | nindent 14 }}
            - name: tmp
              emptyDir: {}
{{- end }}
