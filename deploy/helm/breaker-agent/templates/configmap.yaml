{{- $admin := dict "listen" (printf "0.0.0.0:%d" (int .Values.adminPort)) }}
{{- if .Values.tokenSecret }}{{ $_ := set $admin "token_file" "/etc/breaker-token/token" }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "breaker.metadata" . | nindent 2 }}
data:
  breaker.toml: |
    {{- mergeOverwrite (dict "admin" $admin) (deepCopy .Values.config) | toToml | trim | nindent 4 }}
