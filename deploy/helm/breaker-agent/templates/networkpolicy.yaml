{{- if .Values.networkPolicy.enabled }}
{{- $ports := include "breaker.proxyPorts" . | fromJsonArray }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "breaker.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "breaker.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  # In a rule, an empty list means everyone or every port, so such a rule is left out.
  ingress:
    {{- with .Values.networkPolicy.adminFrom }}
    - from: {{ toJson . }}
      ports: [{port: admin}]
    {{- end }}
    {{- if and $ports .Values.networkPolicy.proxyFrom }}
    - from: {{ toJson .Values.networkPolicy.proxyFrom }}
      ports:
        {{- range $ports }}
        - port: {{ . }}
        {{- end }}
    {{- end }}
{{- end }}
