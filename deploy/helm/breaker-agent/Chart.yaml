apiVersion: v2
name: breaker-agent
description: A circuit breaker on every node. The kernel refuses pods' connections to dead upstreams.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"
