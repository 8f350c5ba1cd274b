# `cargo xtask dist` makes every file. This runs the tests, and only then uploads the files.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
  packages: write
jobs:
  release:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95.0 --profile default && rustup default 1.95.0
      - name: The tag names the version
        run: grep -qx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: cargo xtask lint --advisories
      - run: cargo xtask test
      # The other suites need Debian, or hybrid cgroups. `.ci/run` runs them.
      - run: cargo xtask test --clients --monitoring --packages
      - run: cargo xtask dist
      - name: Upload
        env:
          GH_TOKEN: ${{ github.token }}
          IMAGE: ${{ vars.IMAGE_REPOSITORY }}
        run: |
          gh release create "$GITHUB_REF_NAME" --generate-notes target/dist/*
          if [ -n "$IMAGE" ]; then
            skopeo login --username "$GITHUB_ACTOR" --password-stdin "${IMAGE%%/*}" <<<"$GH_TOKEN"
            skopeo copy --all oci-archive:"$(echo target/dist/*-image.tar)" "docker://$IMAGE:${GITHUB_REF_NAME#v}"
          fi
