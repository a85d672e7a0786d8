{{- if .Values.tls.createClientCA }}
{{- $name := include "spannerstore.name" . }}
# The clients' authority signs itself, so that no other issuer can vouch for a client.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "spannerstore.namedMetadata" (list . (printf "%s-self-signed" $name)) | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "spannerstore.namedMetadata" (list . (include "spannerstore.clientCAName" .)) | nindent 2 }}
spec:
  secretName: {{ include "spannerstore.clientCAName" . }}
  issuerRef: {name: {{ $name }}-self-signed, kind: Issuer}
  isCA: true
  commonName: {{ include "spannerstore.clientCAName" . }}
  duration: 87600h
  # With a new key, a renewal would lock out every client.
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "spannerstore.namedMetadata" (list . (include "spannerstore.clientCAName" .)) | nindent 2 }}
spec:
  ca: {secretName: {{ include "spannerstore.clientCAName" . }}}
{{- end }}
