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
{{- else }}
{{- /* Every pod of the cluster can reach a proxy port, and the proxy lends it the upstream's credentials. */}}
{{- range $name, $upstream := .Values.config.upstreams }}
{{- $urls := toJson (list $upstream.endpoints $upstream.fallback) }}
{{- if and $upstream.listen (or $upstream.cert_file (regexMatch "://[^/\"]*@|[$][{]" $urls)) }}
{{- fail (printf "config.upstreams.%s has credentials or a variable, and its proxy port would lend them to every pod; set networkPolicy.enabled=true, and name its clients in networkPolicy.proxyFrom" $name) }}
{{- end }}
{{- end }}
{{- end }}
