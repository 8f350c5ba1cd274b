# A job that extends this can put `guard` before a command. Set BREAKER_REPOSITORY to the URL of
# breaker-agent's repository, unless the image has breaker-agent already.
.breaker-agent:
  before_script:
    - |
      command -v breaker-agent >/dev/null || {
        breaker_folder=$(mktemp -d) && PATH=$PATH:$breaker_folder/bin
        (
          cd "$breaker_folder" && release=$BREAKER_REPOSITORY/releases/latest/download &&
          curl -fsSLO --max-time 60 "$release/SHA256SUMS" &&
          file=$(grep -o "breaker-agent-.*-linux-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/').tar.gz" SHA256SUMS) &&
          curl -fsSLO --max-time 60 "$release/$file" && grep "$file" SHA256SUMS | sha256sum -c &&
          tar --strip-components 1 -xzf "$file"
        ) || true
      }
      guard() {
        if breaker-agent --version >/dev/null 2>&1; then
          breaker-agent exec --best-effort --report "$CI_PROJECT_DIR/breaker.json" --report "$CI_PROJECT_DIR/breaker.md" ${BREAKER_FLAGS:-} -- "$@"
        else
          echo "warning: breaker-agent could not be installed, so the job runs unguarded" >&2
          "$@"
        fi
      }
  artifacts:
    when: always
    paths: [breaker.json, breaker.md]
