groups:
  - name: breaker-agent
    rules:
      # A dead endpoint alternates between open and half-open, so `== 1` alone would never hold for
      # five minutes. An idle one stays half-open for ever, so `> 0` alone would page for nothing.
      # What tells them apart is that a dead one keeps opening again.
      - alert: BreakerCircuitOpen
        expr: >-
          breaker_state == 1
          or (breaker_state == 2 and ignoring (to) increase(breaker_transitions_total{to="open"}[3m]) > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} of {{ $labels.upstream }} has been down for 5 minutes"
          description: "Run `breaker-agent status {{ $labels.upstream }}` on {{ $labels.instance }}."

      # As above, but an address that nobody has listed has no series of its own.
      - alert: BreakerDiscoveredCircuitOpen
        expr: max_over_time(breaker_discovered_addresses{state="open"}[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "An address that {{ $labels.instance }} has discovered has been down for 10 minutes"
          description: "Run `breaker-agent status` there, or `kubectl breaker status`."

      - alert: BreakerBackendDown
        expr: breaker_failed_backend_callers > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }}, a backend of {{ $labels.backend_of }}, has failed pods on {{ $labels.instance }} for 5 minutes"
          description: "`kubectl breaker status {{ $labels.backend_of }}` says why. Replace it, or mend the network or the policy in between."

      # This goes by what the target used to serve, so it works under any job's name. `up` has no
      # series for a target that was removed on purpose.
      - alert: BreakerAgentDown
        expr: >-
          up == 0 and on (job, instance)
          (last_over_time(breaker_enforcing[1d]) or up{job=~".*breaker.*"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} has not answered for 5 minutes"
          description: "If it is not running, nothing there is guarded, and its proxy ports are closed."

      - alert: BreakerStoppingTraffic
        expr: sum without (layer) (rate(breaker_rejections_total[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Callers of {{ $labels.upstream }} have been turned away for 10 minutes"
          description: "Run `breaker-agent status` on {{ $labels.instance }}. `breaker-agent pause` lets them by."

      - alert: BreakerConfigBroken
        expr: breaker_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The config on {{ $labels.instance }} is broken, and the agent would not start again"
          description: "The last good config runs on. `breaker-agent status` names the line."

      - alert: BreakerNotGuarding
        expr: breaker_degraded == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} guards less than it should ({{ $labels.part }})"
          description: "`breaker-agent status` names the problem. No healthy traffic is stopped."

      - alert: BreakerOverloaded
        expr: >-
          increase(breaker_lost_events_total[5m]) > 0 or increase(breaker_map_errors_total[5m]) > 0
          or increase(breaker_dropped_total{queue="outcomes"}[5m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The agent on {{ $labels.instance }} misses failures, so circuits open late"
          description: "Look for a port scan, a CPU limit or a memory limit. No healthy traffic is stopped."
