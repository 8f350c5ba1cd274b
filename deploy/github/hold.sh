#!/bin/sh
# The command that `exec` runs for the action. It hands on the variables that `exec` has set for
# it, and lasts until it is told to stop, or the runner's worker or temporary folder is gone. With no
# arguments it only lists its variables, which gives the list to compare with.
set -eu
variables() {
    awk 'BEGIN { for (name in ENVIRON) if (ENVIRON[name] !~ /\n/) print name "=" ENVIRON[name] }'
}
[ $# -gt 0 ] || { variables && exit; }
state=$1 worker=$2
variables | grep -vxF -f "$state/environment" | grep -Ev '^(_|SHLVL|PWD|OLDPWD)=' >"$state/variables.new" || true
mv "$state/variables.new" "$state/variables"
while [ -d "$state" ] && [ ! -e "$state/stop" ] && [ -e "/proc/$worker" ]; do
    sleep 0.2 2>/dev/null || sleep 1
done
