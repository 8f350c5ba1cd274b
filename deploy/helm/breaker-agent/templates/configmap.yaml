{{- /* The agent takes [::] for every address of both families, or of the one that the pod has. */}}
{{- $admin := dict "listen" (printf "[::]:%d" (int .Values.adminPort)) "state_file" "/run/breaker/state.json" }}
{{- if .Values.tokenSecret }}{{ $_ := set $admin "token_file" "/etc/breaker-token/token" }}{{ end }}
{{- $config := dict "admin" $admin }}
{{- with include "breaker.holds" . }}{{ $_ := set $config "kubernetes" (dict "holds" .) }}{{ end }}
{{- $config = mergeOverwrite $config (deepCopy .Values.config) }}
{{- range $config.upstreams }}
{{- if .listen }}{{ $_ := set . "listen" (replace "0.0.0.0:" "[::]:" .listen) }}{{ end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "breaker.metadata" . | nindent 2 }}
data:
  breaker.toml: |
    {{- toToml $config | trim | nindent 4 }}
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
