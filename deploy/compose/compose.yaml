# The proxy alone, with no privileges, in front of one registry:
#   cargo xtask image && docker load --input ../../target/dist/breaker-agent-0.1.0-image.tar
#   UPSTREAM_URL=https://pypi.example.com docker compose up
# Other services reach it as http://breaker:4000.
services:
  breaker:
    image: localhost/breaker-agent:0.1.0
    environment:
      UPSTREAM_URL: ${UPSTREAM_URL:?set it to the registry's URL}
      BREAKER_ENABLED: ${BREAKER_ENABLED:-true}
      BREAKER_THRESHOLD: ${BREAKER_THRESHOLD:-3}
      BREAKER_RESET_TIMEOUT: ${BREAKER_RESET_TIMEOUT:-2}
      BREAKER_CGROUP: "off"
      BREAKER_CONFIG: /etc/breaker/breaker.toml
      BREAKER_SOCKET: /tmp/admin.sock
    volumes: ["./breaker.toml:/etc/breaker/breaker.toml:ro", "state:/var/lib/breaker"]
    ports: ["127.0.0.1:4000:4000", "127.0.0.1:9464:9464"]
    healthcheck:
      test: [CMD, breaker-agent, status]
      interval: 10s
    user: "65534:65534"
    read_only: true
    # Without the mode, a restart gives it that of its mount point, which only root can write.
    tmpfs: ["/tmp:mode=1777,uid=65534"]
    cap_drop: [ALL]
    stop_grace_period: 30s
    restart: unless-stopped
volumes:
  state: {}
