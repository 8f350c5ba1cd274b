# A Job with the agent as a native sidecar (Kubernetes 1.29 and later). The same lines suit any pod.
apiVersion: v1
kind: ConfigMap
metadata:
  name: breaker-sidecar
data:
  breaker.toml: |
    [circuit_breaker]
    enabled = true
    reset_timeout = 3
    max_reset_timeout = 30
    # A write that has had no acknowledgement for so many seconds ends with ETIMEDOUT.
    stall_timeout = 20

    [kernel]
    cgroup = "pod"
    discover = true

    [admin]
    # The usual 9464 is OpenTelemetry's too, and the app may need it. To be scraped, listen on [::].
    listen = "127.0.0.1:19464"
    # A pause or a forced state outlasts a restart of the container.
    state_file = "/run/breaker/state.json"
---
apiVersion: batch/v1
kind: Job
metadata:
  name: build
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: app
          image: localhost/busybox:dev  # yours
          command: [sh, -c, "echo building"]
      initContainers:
        - name: breaker
          image: localhost/breaker-agent:0.1.0  # where you pushed it
          # It runs beside the app, and is stopped when the app ends.
          restartPolicy: Always
          # The app starts only after this has passed, so its first connection is guarded.
          startupProbe:
            # It asks by the socket, so the pod starts even if another program has the admin port.
            exec: {command: [breaker-agent, status]}
            timeoutSeconds: 5
            periodSeconds: 1
            failureThreshold: 60
          env:
            - {name: BREAKER_CONFIG, value: /etc/breaker/breaker.toml}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 64Mi}
          securityContext:
            # Kubernetes grants capabilities to user 0 alone.
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [BPF, NET_ADMIN]}
          volumeMounts:
            - {name: breaker-config, mountPath: /etc/breaker, readOnly: true}
            - {name: breaker-cgroups, mountPath: /host/cgroup, readOnly: true}
            - {name: breaker-socket, mountPath: /run/breaker}
      volumes:
        - {name: breaker-config, configMap: {name: breaker-sidecar}}
        - {name: breaker-cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: breaker-socket, emptyDir: {}}
