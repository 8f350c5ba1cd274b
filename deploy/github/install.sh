#!/bin/sh
# Unpacks the release that goes with this action into the working directory, as bin/breaker-agent.
set -eu
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$GITHUB_ACTION_PATH/Cargo.toml")
file=breaker-agent-$version-linux-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/').tar.gz

# Inside another composite action, `github.action_repository` names that one. The path is always
# ours: the runner unpacks an action into _actions/OWNER/REPOSITORY/REF.
case $GITHUB_ACTION_PATH in
*/_actions/*/*/*) repository=$(echo "${GITHUB_ACTION_PATH##*/_actions/}" | cut -d/ -f1,2) ;;
*) repository=$GITHUB_REPOSITORY ;;
esac

# The token goes by a pipe, since any user can read a command line. curl does not follow a redirect
# to another host with it.
api() {
    echo "Authorization: Bearer $INPUT_TOKEN" |
        curl -fsSL --max-time 60 --header @- --header "Accept: $1" "$GITHUB_API_URL/repos/$repository/releases/$2"
}

download_public() {
    release=$GITHUB_SERVER_URL/$repository/releases/download/v$version
    curl -fsL --max-time 60 --remote-name-all "$release/SHA256SUMS" "$release/$file"
}

# A private release's files can be had only from the API, by number. An asset's URL comes before its name.
download_private() {
    api application/vnd.github+json "tags/v$version" >release.json
    for name in SHA256SUMS "$file"; do
        number=$(tr ',{' '[\n*]' <release.json | awk -F '"' -v name="$name" '
            $2 == "url" && sub(/.*\/releases\/assets\//, "", $4) { number = $4 }
            $2 == "name" && $4 == name && number { print number; exit }')
        api application/octet-stream "assets/$number" >"$name"
    done
}

is_whole() { grep -F "$file" SHA256SUMS | sha256sum -c >/dev/null; }

if ! { download_public && is_whole; }; then
    [ -n "${INPUT_TOKEN:-}" ]
    download_private
    is_whole
fi
tar --strip-components 1 -xzf "$file"
