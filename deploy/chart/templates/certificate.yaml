{{- with .Values.tls.issuerRef }}
{{- if $.Values.tls.revocationList }}{{ fail "tls.revocationList needs a Secret of your own: cert-manager writes no such list" }}{{ end }}
{{- $name := include "spannerstore.name" $ }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "spannerstore.metadata" $ | nindent 2 }}
spec:
  secretName: {{ include "spannerstore.secretName" $ | quote }}
  issuerRef: {{ toJson . }}
  privateKey: {algorithm: ECDSA}
  usages: [digital signature, server auth]
  dnsNames:
    - {{ $name }}
    - {{ $name }}.{{ $.Release.Namespace }}
    - {{ $name }}.{{ $.Release.Namespace }}.svc
    {{- range $.Values.tls.extraDNSNames }}
    - {{ quote . }}
    {{- end }}
{{- end }}
