# A job refers to these lists from its own, so that it keeps its before_script and its artifacts.
# Set BREAKER_REPOSITORY to the URL of breaker-agent's repository, on GitLab or GitHub, unless the
# image has breaker-agent already.
.breaker-agent:
  # After this, a job can put `guard` before a command. The reports stay outside the checkout, in the
  # runner's own folder beside it.
  script:
    - |
      command -v breaker-agent >/dev/null || {
        breaker_folder=$(mktemp -d) && PATH=$PATH:$breaker_folder/bin && (
          cd "$breaker_folder" || exit
          for release in -/releases/permalink/latest/downloads releases/latest/download; do
            release=${BREAKER_REPOSITORY:-}/$release
            curl -fsLO --max-time 60 "$release/SHA256SUMS" &&
              file=$(grep -o "breaker-agent-.*-linux-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/').tar.gz" SHA256SUMS) &&
              curl -fsSLO --max-time 60 "$release/$file" && grep "$file" SHA256SUMS | sha256sum -c >/dev/null &&
              tar --strip-components 1 -xzf "$file" && break
          done
        )
      } || true
      breaker_reports=$CI_PROJECT_DIR.tmp/breaker-agent-${CI_JOB_ID:-0}
      export BREAKER_REPORT="$breaker_reports/breaker.json"
      guard() {
        if ! breaker-agent --version >/dev/null 2>&1; then
          echo "warning: breaker-agent could not be installed, so the job runs unguarded" >&2
          "$@"
        elif mkdir -p "$breaker_reports" 2>/dev/null; then
          breaker-agent exec --best-effort --report "$BREAKER_REPORT" --report "$breaker_reports/breaker.md" ${BREAKER_FLAGS:-} -- "$@"
        else
          breaker-agent exec --best-effort ${BREAKER_FLAGS:-} -- "$@"
        fi
      }
  # GitLab takes artifacts only from the checkout. This puts breaker.json and breaker.md there, once
  # the job's commands are over.
  after_script:
    - |
      cp "$CI_PROJECT_DIR.tmp/breaker-agent-${CI_JOB_ID:-0}"/breaker.* "$CI_PROJECT_DIR" 2>/dev/null || true
