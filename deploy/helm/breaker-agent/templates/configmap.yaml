apiVersion: v1
kind: ConfigMap
metadata: {{- include "breaker.metadata" . | nindent 2 }}
data:
  breaker.toml: |
    {{- include "breaker.config" . | nindent 4 }}
{{- with include "breaker.holds" . }}
---
# `kubectl breaker` writes its data. The chart sets none, so no upgrade or rollback undoes a hold.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ . }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "breaker.selector" $ | nindent 4 }}
{{- end }}
