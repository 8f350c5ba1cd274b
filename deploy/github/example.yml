name: Build
on: push
jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: OWNER/breaker-agent@v0.1.0
        with:
          mirrors: npm=https://npm.example.com,https://mirror.example.com/npm
      - run: npm ci && npm test
      - name: Tell an outage from a broken build
        if: failure()
        run: |
          "$BREAKER_FINISH"
          jq -r 'if .outage then "down: \([.upstreams[].name])" else "the build is broken" end' "$BREAKER_REPORT"
