apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "breaker.metadata" . | nindent 2 }}
  {{- with include "breaker.holds" . }}
  annotations: {breaker-agent/holds: {{ . }}}
  {{- end }}
spec:
  # A node's new agent is ready before its old one goes, so the proxy's Service always has one there.
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "breaker.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "breaker.selector" . | nindent 8 }}
      annotations: {{ merge (dict "breaker-agent/enabled" "false") .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ include "breaker.name" . }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toJson }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      # A Service named "breaker" would otherwise set variables such as BREAKER_PORT.
      enableServiceLinks: false
      # The delay below, and the 30 s of limits.drain_timeout.
      terminationGracePeriodSeconds: 35
      # Through their processes, the agent finds the pods' network namespaces and their connections.
      hostPID: {{ .Values.privileged }}
      containers:
        - name: agent
          image: {{ include "breaker.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          env:
            - {name: BREAKER_CONFIG, value: /etc/breaker/breaker.toml}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- if .Values.service.enabled }}
            # kube-proxy needs a moment to stop sending clients to a pod that is leaving.
            - {name: BREAKER_SHUTDOWN_DELAY, value: 5s}
            {{- end }}
            {{- range .Values.env }}
            {{- if has .name (list "BREAKER_ENABLED" "NORA_CB_ENABLED") }}
            {{- fail (printf "env: %s would beat the ConfigMap; set config.circuit_breaker.enabled instead" .name) }}
            {{- end }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: admin, containerPort: {{ int .Values.adminPort }}}
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            # Kubernetes grants capabilities to user 0 alone.
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [BPF, NET_ADMIN]}
            seccompProfile: {type: RuntimeDefault}
            {{- with .Values.seLinuxOptions }}
            seLinuxOptions: {{ toJson . }}
            {{- end }}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/breaker, readOnly: true}
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
            - {name: socket, mountPath: /run/breaker}
            {{- if .Values.tokenSecret }}
            - {name: token, mountPath: /etc/breaker-token, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "breaker.name" . }}}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: socket, emptyDir: {}}
        {{- with .Values.tokenSecret }}
        - {name: token, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
