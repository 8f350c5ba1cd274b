name: breaker-agent's summary
description: Ends the guard when the job ends, and writes the step summary
runs:
  using: node24
  main: main.cjs
  post: post.cjs
