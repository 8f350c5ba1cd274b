#!/bin/sh
# Ends the guard, which writes its reports, and adds one of them to the step's summary. The action
# runs this when the job ends, unless a step has done so before. It never fails that step.
cd "$(dirname "$0")" && [ ! -e stop ] && touch stop || exit 0
tries=0
until [ -e ended ] || [ $((tries += 1)) -gt 300 ]; do sleep 0.1; done
# The rest of the log has an annotation for each outage.
tail -c +$(($(wc -c <told) + 1)) log
cat report.md >>"$GITHUB_STEP_SUMMARY"
exit 0
