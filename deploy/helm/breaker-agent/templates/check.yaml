# Running agents keep their old config if the new one is broken, so an upgrade would pass, and the next
# agent to start would crash. This pod has the new image check the new config before anything changes.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "breaker.name" . | trunc 57 | trimSuffix "-" }}-check
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
    breaker-agent/enabled: "false"
    # A mesh's sidecar would keep the pod from completing.
    sidecar.istio.io/inject: "false"
    linkerd.io/inject: disabled
    config: {{ include "breaker.config" . | quote }}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toJson }}
  tolerations: {{ toJson .Values.tolerations }}
  containers:
    - name: check
      image: {{ include "breaker.image" . }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: [check, --config, /etc/breaker/breaker.toml]
      terminationMessagePolicy: FallbackToLogsOnError
      env:
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        {{- range .Values.env }}
        - {{ toJson . }}
        {{- end }}
      resources: {{ toJson .Values.resources }}
      securityContext:
        # It has to read the same files as the agents.
        runAsUser: 0
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: config, mountPath: /etc/breaker, readOnly: true}
        {{- if .Values.tokenSecret }}
        - {name: token, mountPath: /etc/breaker-token, readOnly: true}
        {{- end }}
        {{- range .Values.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - name: config
      downwardAPI:
        items: [{path: breaker.toml, fieldRef: {fieldPath: "metadata.annotations['config']"}}]
    {{- with .Values.tokenSecret }}
    - {name: token, secret: {secretName: {{ quote . }}}}
    {{- end }}
    {{- range .Values.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
