{{- with .Values.exports.schedule }}
{{- if not $.Values.exports.volume }}{{ fail "exports.schedule needs exports.volume" }}{{ end }}
{{- /* The defaults are repeated here, as `helm upgrade --reuse-values` does not see new ones. */}}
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
              args:
                - export
                - /exports
                - --gzip
                - --keep={{ $.Values.exports.keep | default 30 | int }}
                {{- if $.Values.tenants }}
                - --each-tenant
                {{- end }}
                {{- range $.Values.extraArgs }}
                {{- /* The connection is the replicas'. */}}
                {{- if regexMatch "^--spanner-(endpoint|omni|plain-text)" . }}
                - {{ quote . }}
                {{- end }}
                {{- end }}
              resources:
                requests:
                  memory: {{ $.Values.exports.memory | default "1Gi" }}
                  ephemeral-storage: {{ $.Values.exports.scratch | default "4Gi" }}
              volumeMounts:
                - {name: exports, mountPath: /exports}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: exports
              {{- toYaml $.Values.exports.volume | nindent 14 }}
            - name: tmp
              emptyDir: {}
{{- end }}
