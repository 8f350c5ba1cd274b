{{- define "breaker.name" -}}
{{ ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "breaker.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "breaker.metadata" -}}
name: {{ include "breaker.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "breaker.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* The upstreams' proxy ports, as a JSON list. */}}
{{- define "breaker.proxyPorts" -}}
{{- $ports := list }}
{{- range .Values.config.upstreams }}
{{- with .listen }}{{ $ports = append $ports (splitList ":" . | last) }}{{ end }}
{{- end }}
{{- toJson $ports }}
{{- end }}

{{/* The name of the ConfigMap with the fleet's holds. It is empty if there is none. */}}
{{- define "breaker.holds" -}}
{{- if (.Values.holds | default dict).enabled }}{{ include "breaker.name" . }}-holds{{ end }}
{{- end }}

{{- define "breaker.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{/* The text of breaker.toml. */}}
{{- define "breaker.config" -}}
{{- /* The agent takes [::] for every address of both families, or of the one that the pod has. */}}
{{- $admin := dict "listen" (printf "[::]:%d" (int .Values.adminPort)) "state_file" "/run/breaker/state.json" }}
{{- if .Values.tokenSecret }}{{ $_ := set $admin "token_file" "/etc/breaker-token/token" }}{{ end }}
{{- $config := dict "admin" $admin }}
{{- with include "breaker.holds" . }}{{ $_ := set $config "kubernetes" (dict "holds" .) }}{{ end }}
{{- $config = mergeOverwrite $config (deepCopy .Values.config) }}
{{- range $config.upstreams }}
{{- if .listen }}{{ $_ := set . "listen" (replace "0.0.0.0:" "[::]:" .listen) }}{{ end }}
{{- end }}
{{- toToml $config | trim }}
{{- end }}
