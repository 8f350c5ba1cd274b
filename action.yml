name: breaker-agent
description: Makes the later steps of a job fail fast when a registry or API is down, and says which one it was
branding: {icon: zap-off, color: orange}
inputs:
  mirrors:
    description: One TOOL=URL,URL on each line. The tool is pip, uv, npm, go, or a variable that takes a URL
  never-refuse:
    description: Addresses, CIDRs or host names that are never refused, with commas between them
  docker:
    description: Also guard the Docker daemon and its containers. Only for a machine that runs one job at a time
    default: "false"
  config:
    description: A config file
  binary:
    description: An installed breaker-agent, to use in place of the release that goes with this action
runs:
  using: composite
  steps:
    - if: runner.os == 'Linux'
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/deploy/github/start.sh"
      env:
        INPUT_MIRRORS: ${{ inputs.mirrors }}
        INPUT_NEVER_REFUSE: ${{ inputs.never-refuse }}
        INPUT_DOCKER: ${{ inputs.docker }}
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_BINARY: ${{ inputs.binary }}
        ACTION_REPOSITORY: ${{ github.action_repository }}
    # Only a JavaScript action can have a step at the job's end, and a path here counts from the
    # workspace. So the step above has put one beside the workspace, where no checkout removes it.
    - if: runner.os == 'Linux'
      uses: ./../.breaker-agent-finish
