name: breaker-agent
description: Makes the later steps of a job fail fast when a registry or API is down, and says which one it was
branding: {icon: zap-off, color: orange}
inputs:
  mirrors:
    description: One TOOL=URL,URL on each line. The tool is pip, uv, npm, pnpm, yarn, go, conda, maven, or a variable that takes a URL
  observe:
    description: Report what failed and what would have been refused, and stop nothing
    default: "false"
  max-wait:
    description: End a connection that is waited on and makes no progress for this long. A DURATION, or NAME=DURATION for one host, with commas between several
  never-refuse:
    description: Addresses, CIDRs or host names that are never refused, with commas between them
  docker:
    description: Also guard the Docker daemon and its containers. Only for a machine that runs one job at a time
    default: "false"
  config:
    description: A config file
  binary:
    description: An installed breaker-agent, to use in place of the release that goes with this action
  token:
    description: Reads the release, if this action's repository is private
    default: ${{ github.token }}
runs:
  using: composite
  steps:
    - id: start
      if: runner.os == 'Linux'
      shell: sh
      run: sh "$GITHUB_ACTION_PATH/deploy/github/start.sh"
      env:
        INPUT_MIRRORS: ${{ inputs.mirrors }}
        INPUT_OBSERVE: ${{ inputs.observe }}
        INPUT_MAX_WAIT: ${{ inputs.max-wait }}
        INPUT_NEVER_REFUSE: ${{ inputs.never-refuse }}
        INPUT_DOCKER: ${{ inputs.docker }}
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_BINARY: ${{ inputs.binary }}
        INPUT_TOKEN: ${{ inputs.token }}
    # Only a JavaScript action can have a step at the job's end, and a path here counts from the
    # workspace. So the step above puts one beside the workspace, where no checkout removes it. It
    # does not where that cannot be written, nor in a container, where JavaScript may not run.
    - if: steps.start.outputs.finish == 'true'
      uses: ./../.breaker-agent-finish
