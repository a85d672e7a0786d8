{{/* A CronJob's name has at most 52 characters, with its suffix. */}}
{{- define "spannerstore.name" -}}
{{- $name := ternary .Release.Name (printf "%s-spannerstore" .Release.Name) (contains "spannerstore" .Release.Name) -}}
{{- if gt (len $name) 45 }}{{ fail "the release's name is too long: use at most 32 characters" }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "spannerstore.secretName" -}}
{{- .Values.tls.secretName | default (printf "%s-tls" (include "spannerstore.name" .)) -}}
{{- end }}

{{- define "spannerstore.clientCAName" -}}
{{- include "spannerstore.name" . }}-client-ca
{{- end }}

{{- define "spannerstore.labels" -}}
app.kubernetes.io/name: spannerstore
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The exports' pods must not match this. */}}
{{- define "spannerstore.replicaLabels" -}}
{{ include "spannerstore.labels" . }}
app.kubernetes.io/component: replica
{{- end }}

{{- define "spannerstore.metadata" -}}
{{ include "spannerstore.namedMetadata" (list . (include "spannerstore.name" .)) }}
{{- end }}

{{/* It takes a list of the chart's context and a name. */}}
{{- define "spannerstore.namedMetadata" -}}
name: {{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "spannerstore.labels" (first .) | nindent 2 }}
{{- end }}

{{- define "spannerstore.pod" -}}
serviceAccountName: {{ include "spannerstore.name" . }}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* It ends in env, to which a container may add. */}}
{{- define "spannerstore.container" -}}
image: {{ .Values.image | quote }}
imagePullPolicy: IfNotPresent
command: [spannerstore]
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
env:
  - {name: SPANNERSTORE_DATABASE, value: {{ .Values.database | quote }}}
  {{- range $name, $value := .Values.env }}
  - {name: {{ $name | quote }}, value: {{ $value | quote }}}
  {{- end }}
{{- end }}
