image:
  # Where you pushed the result of `cargo xtask image`.
  repository: localhost/breaker-agent
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# breaker.toml, as YAML. It becomes a ConfigMap, which the agents reload without a restart.
config:
  circuit_breaker:
    # Observe first. `observe_only: true` beats this, and every override and annotation too.
    enabled: false
    reset_timeout: 3
    max_reset_timeout: 30
    recheck: true
    stall_timeout: 20
  kernel:
    cgroup: pods
    discover: true
  # The agents get only the rights that these need.
  kubernetes:
    services: true  # pods are steered round a Service's failing backend, unless it opts out
    modes: true  # a namespace or a pod may choose to observe, enforce or be left out
    events: true  # a pod that is refused or steered gets an Event, and so does a failing backend
    # namespaces: [ci]
    # selector: tier=build
  upstreams: {}
  #   pypi:
  #     listen: "[::]:4000"
  #     endpoints: [https://pypi.example.com]

# The ConfigMap through which `kubectl breaker` pauses and forces the whole fleet.
holds:
  enabled: true

# false: only CAP_BPF and CAP_NET_ADMIN. Nobody is then steered round a backend, refused processes
# are shown by id, and only stalled writers are freed, not readers or the clients of a silent server.
privileged: true
# For `privileged: false` on nodes that enforce SELinux, such as {type: spc_t}.
seLinuxOptions: {}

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
# The proxy lends its endpoints' credentials to whoever reaches it. So this has to be on if an upstream
# with a proxy port has a client certificate, or a user name or a ${NAME} in a URL.
networkPolicy:
  enabled: false
  proxyFrom:
    - podSelector: {}
  # The admin port names every pod and what it calls. kube-system has the API server's tunnel, if there
  # is one. If not, `kubectl breaker` needs the API server's addresses here, as an ipBlock.
  adminFrom:
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: kube-system}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# These two need the Prometheus operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
alertRules:
  enabled: false
  labels: {}
