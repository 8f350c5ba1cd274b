#!/bin/bash
# Unpacks the release that goes with this action into the working directory, as bin/breaker-agent.
set -euo pipefail
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$GITHUB_ACTION_PATH/Cargo.toml")
file=breaker-agent-$version-linux-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/').tar.gz
release=$GITHUB_SERVER_URL/$ACTION_REPOSITORY/releases/download/v$version
curl -fsSL --max-time 60 --remote-name-all "$release/SHA256SUMS" "$release/$file"
sha256sum --check --ignore-missing --quiet SHA256SUMS
tar --strip-components 1 -xzf "$file"
