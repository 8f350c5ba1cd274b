#!/bin/bash
# Ends the guard, which writes its reports, and adds one of them to the step's summary. The action
# runs this when the job ends, unless a step has done so before.
set -eu
cd "$(dirname "$0")"
[ ! -e stop ] || exit 0
touch stop
for _ in {1..300}; do [ -e ended ] || sleep 0.1; done
cat log
cat report.md >>"$GITHUB_STEP_SUMMARY"
if grep -q '"outage": true' report.json; then
    echo "::warning title=breaker-agent::An upstream failed during this job. The summary says which."
fi
