# Unit tests of the alert rules, for `promtool test rules`.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 30s
tests:
  - name: an endpoint that stays down fires although trials interrupt open
    interval: 1m
    input_series:
      - series: breaker_state{upstream="npm", endpoint="a", instance="node1"}
        values: 0 1 2 1 2 2 1 2 2 1 0 0
      - series: breaker_transitions_total{upstream="npm", endpoint="a", instance="node1", to="open"}
        values: 0+1x9 9 9
      - series: breaker_state{upstream="npm", endpoint="rarely seen open", instance="node1"}
        values: 0 2x8 0 0
      - series: breaker_transitions_total{upstream="npm", endpoint="rarely seen open", instance="node1", to="open"}
        values: 0+1x9 9 9
    alert_rule_test:
      - {eval_time: 5m, alertname: BreakerCircuitOpen}
      - eval_time: 8m
        alertname: BreakerCircuitOpen
        exp_alerts:
          - exp_labels: {severity: warning, upstream: npm, endpoint: a, instance: node1}
            exp_annotations:
              summary: a of npm has been down for 5 minutes
              description: Run `breaker-agent status npm` on node1.
          - exp_labels: {severity: warning, upstream: npm, endpoint: rarely seen open, instance: node1}
            exp_annotations:
              summary: rarely seen open of npm has been down for 5 minutes
              description: Run `breaker-agent status npm` on node1.
      - {eval_time: 11m, alertname: BreakerCircuitOpen}

  - name: an endpoint that tripped once and is then idle does not fire
    interval: 1m
    input_series:
      - series: breaker_state{upstream="npm", endpoint="a"}
        values: 0 1 2x30
      - series: breaker_transitions_total{upstream="npm", endpoint="a", to="open"}
        values: 0 1x31
      - series: breaker_transitions_total{upstream="npm", endpoint="a", to="half_open"}
        values: 0 0 1x30
    alert_rule_test:
      - {eval_time: 6m, alertname: BreakerCircuitOpen}
      - {eval_time: 7m, alertname: BreakerCircuitOpen}
      - {eval_time: 30m, alertname: BreakerCircuitOpen}

  - name: lasting trouble fires, and a blip does not
    interval: 1m
    input_series:
      - {series: 'breaker_rejections_total{upstream="(discovered)", layer="connect", instance="node1"}', values: 0+5x20}
      - {series: 'breaker_config_valid{instance="node1"}', values: 1 0x20}
      - {series: 'breaker_lost_events_total{instance="node1"}', values: 0+9x20}
      - {series: 'breaker_rejections_total{upstream="npm", layer="proxy", instance="blip"}', values: 0 50x20}
      - {series: 'breaker_config_valid{instance="blip"}', values: 1 0 0 1x20}
      - {series: 'breaker_map_errors_total{instance="blip"}', values: 0 9x20}
      - {series: 'breaker_degraded{instance="node1", part="pod_watch"}', values: 0 1x20}
      - {series: 'breaker_degraded{instance="blip", part="cgroup"}', values: 0 1 0x20}
    alert_rule_test:
      - eval_time: 7m
        alertname: BreakerNotGuarding
        exp_alerts:
          - exp_labels: {severity: warning, instance: node1, part: pod_watch}
            exp_annotations:
              summary: The agent on node1 guards less than it should (pod_watch)
              description: "`breaker-agent status` names the problem. No healthy traffic is stopped."
      - eval_time: 12m
        alertname: BreakerStoppingTraffic
        exp_alerts:
          - exp_labels: {severity: warning, upstream: (discovered), instance: node1}
            exp_annotations:
              summary: Callers of (discovered) have been turned away for 10 minutes
              description: Run `breaker-agent status` on node1. `breaker-agent pause` lets them by.
      - eval_time: 7m
        alertname: BreakerConfigBroken
        exp_alerts:
          - exp_labels: {severity: warning, instance: node1}
            exp_annotations:
              summary: The config on node1 is broken, and the agent would not start again
              description: The last good config runs on. `breaker-agent status` names the line.
      - eval_time: 17m
        alertname: BreakerOverloaded
        exp_alerts:
          - exp_labels: {severity: info, instance: node1}
            exp_annotations:
              summary: The agent on node1 misses failures, so circuits open late
              description: Look for a port scan, a CPU limit or a memory limit. No healthy traffic is stopped.

  - name: an agent that stops answering fires, and another program that does is not ours to report
    interval: 1m
    input_series:
      - {series: 'up{job="nodes", instance="node1"}', values: 1 1 0x30}
      - {series: 'breaker_enforcing{job="nodes", instance="node1"}', values: 1 1 stale}
      - {series: 'up{job="breaker/breaker-agent", instance="never started"}', values: 0x30}
      - {series: 'up{job="nodes", instance="restarted"}', values: 1 0 1x30}
      - {series: 'breaker_enforcing{job="nodes", instance="restarted"}', values: 1 _ 1x30}
      - {series: 'up{job="database", instance="node1"}', values: 1 0x30}
    alert_rule_test:
      - {eval_time: 4m, alertname: BreakerAgentDown}
      - eval_time: 20m
        alertname: BreakerAgentDown
        exp_alerts:
          - exp_labels: {severity: warning, job: nodes, instance: node1}
            exp_annotations:
              summary: The agent on node1 has not answered for 5 minutes
              description: If it is not running, nothing there is guarded, and its proxy ports are closed.
          - exp_labels: {severity: warning, job: breaker/breaker-agent, instance: never started}
            exp_annotations:
              summary: The agent on never started has not answered for 5 minutes
              description: If it is not running, nothing there is guarded, and its proxy ports are closed.

  - name: a discovered circuit or a backend that stays down fires, and a short outage does not
    interval: 1m
    input_series:
      - {series: 'breaker_discovered_addresses{instance="node1", state="open"}', values: 0 1 0 1 1 0 1x10}
      - {series: 'breaker_discovered_addresses{instance="blip", state="open"}', values: 0 1 1 1 0x20}
      - {series: 'breaker_discovered_addresses{instance="blip", state="half_open"}', values: 0 0 0 0 1x20}
      - {series: 'breaker_failed_backend_callers{instance="node1", backend_of="web.shop", backend="shop/web-1"}', values: 0 1x20}
      - {series: 'breaker_failed_backend_callers{instance="blip"}', values: _ 1 1 stale}
    alert_rule_test:
      - eval_time: 12m
        alertname: BreakerDiscoveredCircuitOpen
        exp_alerts:
          - exp_labels: {severity: warning, instance: node1, state: open}
            exp_annotations:
              summary: An address that node1 has discovered has been down for 10 minutes
              description: Run `breaker-agent status` there, or `kubectl breaker status`.
      - eval_time: 7m
        alertname: BreakerBackendDown
        exp_alerts:
          - exp_labels: {severity: warning, instance: node1, backend_of: web.shop, backend: shop/web-1}
            exp_annotations:
              summary: shop/web-1, a backend of web.shop, has failed pods on node1 for 5 minutes
              description: "`kubectl breaker status web.shop` says why. Replace it, or mend the network or the policy in between."
