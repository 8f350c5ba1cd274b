{{- if .Values.service.enabled }}
apiVersion: v1
kind: Service
metadata: {{- include "breaker.metadata" . | nindent 2 }}
spec:
  selector: {{- include "breaker.selector" . | nindent 4 }}
  internalTrafficPolicy: Local
  ports:
    {{- range include "breaker.proxyPorts" . | fromJsonArray }}
    - {name: proxy-{{ . }}, port: {{ . }}}
    {{- else }}
    {{- fail "service.enabled needs an upstream with a proxy port; set config.upstreams.NAME.listen" }}
    {{- end }}
{{- end }}
