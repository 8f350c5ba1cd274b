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
