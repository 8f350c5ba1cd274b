{{- $role := printf "%s.%s" (include "breaker.name" .) .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "breaker.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- if dig "kubernetes" "modes" false .Values.config }}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  {{- end }}
  {{- if dig "kubernetes" "services" false .Values.config }}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  {{- end }}
  {{- if dig "kubernetes" "events" false .Values.config }}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "breaker.name" . }}, namespace: {{ quote .Release.Namespace }}}
{{- with include "breaker.holds" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "breaker.metadata" $ | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ . }}], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "breaker.metadata" $ | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "breaker.name" $ }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "breaker.name" $ }}, namespace: {{ quote $.Release.Namespace }}}
---
# What `kubectl breaker` needs. Bind whoever is on call to it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "breaker.name" $ }}-operator
  namespace: {{ $.Release.Namespace | quote }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ . }}], verbs: [get, update]}
{{- end }}
