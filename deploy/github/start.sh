#!/bin/sh
# Starts an `exec` that lasts as long as the job, and has it adopt the runner's worker process, of
# which every later step is a child. Only a wrong input fails this step. A job's container may have
# no more than BusyBox, so these scripts keep to POSIX.
set -euf
here=$GITHUB_ACTION_PATH/deploy/github

warn() { echo "::warning title=breaker-agent::$1"; }
give_up() { warn "$1" && exit 0; }
is_true() { case $1 in [Tt][Rr][Uu][Ee]) ;; *) false ;; esac }

[ -z "${BREAKER_FINISH:-}" ] || give_up "This job is guarded already."
worker=$PPID
while [ "${worker:-0}" -gt 1 ] && [ "$(cat "/proc/$worker/comm" 2>/dev/null)" != Runner.Worker ]; do
    worker=$(sed -n 's/^PPid:[^0-9]*//p' "/proc/$worker/status" 2>/dev/null) || worker=
done
if [ "${worker:-0}" -gt 1 ]; then
    set -- --adopt "$worker"
    ! is_true "${INPUT_DOCKER:-}" || set -- "$@" --whole-cgroup --cgroup /sys/fs/cgroup/system.slice
else
    warn "The job runs unguarded, since the runner is out of reach, as in a container job."
    # Choosing a mirror takes no hooks.
    [ -n "${INPUT_MIRRORS:-}" ] || exit 0
    worker=
    set -- --cgroup off
fi

state=$(mktemp -d "$RUNNER_TEMP/breaker-agent.XXXXXX") ||
    give_up "The job runs unguarded, since the runner's temporary folder cannot be written."
agent=${INPUT_BINARY:-$state/bin/breaker-agent}
[ -n "${INPUT_BINARY:-}" ] || (cd "$state" && sh "$here/install.sh") ||
    give_up "The job runs unguarded, since the release could not be installed."
unset INPUT_TOKEN

set -- "$@" --best-effort --report "$state/report.json" --report "$state/report.md"
while read -r mirror; do
    [ -z "$mirror" ] || set -- "$@" --mirror "$mirror"
done <<END
$(printf %s "${INPUT_MIRRORS:-}" | tr -d '\r')
END
for limit in $(printf %s "${INPUT_MAX_WAIT:-}" | tr -d ' \r' | tr , ' '); do
    set -- "$@" --max-wait "$limit"
done
case ${INPUT_OBSERVE:-false} in
[Ff][Aa][Ll][Ss][Ee]) ;;
[Tt][Rr][Uu][Ee]) set -- "$@" --observe ;;
*) echo "::error title=breaker-agent::The input observe is true or false." && exit 1 ;;
esac
[ -z "${INPUT_NEVER_REFUSE:-}" ] || set -- "$@" --never-refuse "$INPUT_NEVER_REFUSE"
[ -z "${INPUT_CONFIG:-}" ] || set -- "$@" --config "$INPUT_CONFIG"

"$agent" --version >/dev/null 2>&1 ||
    give_up "The job runs unguarded, since the agent does not run here. It needs glibc, which Alpine lacks."
export TMPDIR="$state"
(umask 077 && sh "$here/hold.sh" >"$state/environment")
{
    status=0
    # In a session of its own, it outlasts a signal that cancels this step.
    $(command -v setsid) "$agent" exec "$@" -- sh "$here/hold.sh" "$state" "$worker" || status=$?
    echo "$status" >"$state/ended"
} </dev/null >"$state/log" 2>&1 &
until [ -e "$state/variables" ] || [ -s "$state/ended" ]; do sleep 0.05 2>/dev/null || sleep 1; done
rm "$state/environment"
cp "$state/log" "$state/told"
sed 's/^breaker-agent: warning: /::warning title=breaker-agent::/' "$state/told"
if [ ! -e "$state/variables" ]; then
    [ "$(cat "$state/ended")" != 2 ] || exit 1
    give_up "The job runs unguarded, since the agent could not start."
fi

# The runner shows these variables above each later step, and knows a secret only as it was stored.
{ grep -o '://[^/@]*@' "$state/variables" || true; } | sed 's/%/%25/g; s|^://\(.*\)@$|::add-mask::\1|'
sed -n 's/^YARN_NPM_AUTH_IDENT=/::add-mask::/p' "$state/variables"
cp "$here/finish.sh" "$state" && chmod +x "$state/finish.sh"
# `exec` removes the files that it wrote for npm and Maven when it ends, and steps may follow that.
(set +f && cp -RP "$state"/breaker-mirrors-* "$state/mirrors") 2>/dev/null || true
{
    sed 's|/breaker-mirrors-[[:alnum:]]*/|/mirrors/|' "$state/variables"
    echo "BREAKER_FINISH=$state/finish.sh"
    echo "BREAKER_REPORT=$state/report.json"
} >>"$GITHUB_ENV"

[ -n "$worker" ] || exit 0
finish=$GITHUB_WORKSPACE/../.breaker-agent-finish
{ mkdir -p "$finish" && cp -R "$here/finish/." "$finish"; } 2>/dev/null ||
    give_up "The job is guarded, but gets a summary only if a step runs \$BREAKER_FINISH, since the folder above the workspace cannot be written."
echo finish=true >>"$GITHUB_OUTPUT"
