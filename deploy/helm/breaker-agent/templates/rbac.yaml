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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "breaker.name" . }}, namespace: {{ quote .Release.Namespace }}}
