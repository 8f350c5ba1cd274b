#!/bin/bash
# Starts an `exec` that lasts as long as the job, and has it adopt the runner's worker process, of
# which every later step is a child. Only a wrong input fails this step.
set -euo pipefail
here=$GITHUB_ACTION_PATH/deploy/github
cp -rT "$here/finish" "$GITHUB_WORKSPACE/../.breaker-agent-finish"

give_up() {
    echo "::warning title=breaker-agent::$1"
    exit 0
}
[ -z "${BREAKER_FINISH:-}" ] || give_up "This job is guarded already."
state=$(mktemp -d "$RUNNER_TEMP/breaker-agent.XXXXXX")
agent=${INPUT_BINARY:-$state/bin/breaker-agent}
[ -n "$INPUT_BINARY" ] || (cd "$state" && bash "$here/install.sh") ||
    give_up "The job runs unguarded, since the release could not be installed."

worker=$PPID
while [ "$worker" -gt 1 ] && [ "$(cat "/proc/$worker/comm")" != Runner.Worker ]; do
    worker=$(awk '/^PPid:/ { print $2 }' "/proc/$worker/status")
done
[ "$worker" -gt 1 ] || give_up "The job runs unguarded, since the runner is out of reach, as in a container job."

flags=(--best-effort --adopt "$worker" --report "$state/report.json" --report "$state/report.md")
while read -r mirror; do
    [ -z "${mirror%$'\r'}" ] || flags+=(--mirror "$mirror")
done <<<"$INPUT_MIRRORS"
[ -z "$INPUT_NEVER_REFUSE" ] || flags+=(--never-refuse "$INPUT_NEVER_REFUSE")
[ -z "$INPUT_CONFIG" ] || flags+=(--config "$INPUT_CONFIG")
[ "${INPUT_DOCKER,,}" != true ] || flags+=(--whole-cgroup --cgroup /sys/fs/cgroup/system.slice)

env -0 | LC_ALL=C sort -z >"$state/environment"
{
    setsid --wait "$agent" exec "${flags[@]}" -- bash "$here/hold.sh" "$state" "$worker" || true
    touch "$state/ended"
} </dev/null >"$state/log" 2>&1 &
until [ -e "$state/variables" ] || [ -e "$state/ended" ]; do sleep 0.05; done
rm "$state/environment"
[ -e "$state/variables" ] || { cat "$state/log" && exit 1; }
sed -n 's/^breaker-agent: warning: /::warning title=breaker-agent::/p' "$state/log"

install "$here/finish.sh" "$state"
{
    cat "$state/variables"
    echo "BREAKER_FINISH=$state/finish.sh"
    echo "BREAKER_REPORT=$state/report.json"
} >>"$GITHUB_ENV"
