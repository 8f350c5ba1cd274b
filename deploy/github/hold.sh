#!/bin/bash
# The command that `exec` runs for the action. It hands on the variables that `exec` has set for
# it, and lasts until it is told to stop or the runner's worker is gone.
set -eu
state=$1 worker=$2
env -0 | LC_ALL=C sort -z | LC_ALL=C comm -z -13 "$state/environment" - |
    grep -zEv '^(_|SHLVL|PWD|OLDPWD)=' | tr '\0' '\n' >"$state/variables.new"
mv "$state/variables.new" "$state/variables"
while [ ! -e "$state/stop" ] && [ -e "/proc/$worker" ]; do sleep 0.2; done
