image:
  # Where you pushed the result of `cargo xtask image`.
  repository: localhost/breaker-agent
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# breaker.toml, as YAML. It becomes a ConfigMap, which the agents reload without a restart.
config:
  circuit_breaker:
    # Observe first. This is the only switch, so one edit stops every node from enforcing.
    enabled: false
    reset_timeout: 3
    max_reset_timeout: 30
    recheck: true
    stall_timeout: 20
  kernel:
    cgroup: pods
    discover: true
  kubernetes: {}
  #   namespaces: [ci]
  #   selector: tier=build
  upstreams: {}
  #   pypi:
  #     listen: 0.0.0.0:4000
  #     endpoints: [https://pypi.example.com]

# false: only CAP_BPF and CAP_NET_ADMIN. Refused processes are then shown by id, not by name, and
# only stalled writers are freed, not readers or the clients of a silent server.
privileged: true

# The admin port: metrics, health checks and the dashboard.
adminPort: 9464
# A Secret whose key `token` allows control over the admin port.
tokenSecret: ""
# For the ${NAME}s in the config.
env: []
# For a ca_file.
extraVolumes: []
extraVolumeMounts: []

# docs/performance.md has the measured use. There is no CPU limit, since a throttled agent trips late.
resources:
  requests: {cpu: 10m, memory: 24Mi}
  limits: {memory: 256Mi}  # docs/performance.md#sizing says what it is spent on

# Two releases whose selectors do not overlap make a canary.
nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: ""
podAnnotations: {}

# A Service for the upstreams' proxy ports, which takes each client to the agent on its own node.
service:
  enabled: false
# The proxy lends its endpoints' credentials to whoever reaches it, so say who may.
networkPolicy:
  enabled: false
  proxyFrom:
    - podSelector: {}
  adminFrom:
    - namespaceSelector: {}

# These two need the Prometheus operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
alertRules:
  enabled: false
  labels: {}
