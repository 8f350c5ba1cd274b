//! Formatting, lints and types, for every language here.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{ebpf, setup, target_dir};

const SCRIPT_TOOLS: [&str; 2] = ["typescript@5.9.3", "oxlint@1.16.0"];

pub fn run(sh: &Shell) -> Result<()> {
    for manifest in ["Cargo.toml", "breaker-ebpf/Cargo.toml", "fuzz/Cargo.toml"] {
        cmd!(sh, "cargo fmt --all --check --manifest-path {manifest}").run()?;
    }
    cmd!(sh, "cargo clippy --locked --workspace --all-targets -- -D warnings").run()?;
    ebpf::cargo(sh, "clippy")?.args(["--", "-D", "warnings"]).run()?;
    let target = target_dir();
    cmd!(
        sh,
        "cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir {target} -- -D warnings"
    )
    .run()?;

    setup::packages(sh, &["npm", "shellcheck"])?;
    cmd!(sh, "shellcheck .ci/run tests/kubernetes/node.sh tests/qemu/init").run()?;
    let tools = setup::cache()?.join(SCRIPT_TOOLS.join("-"));
    if !tools.join("node_modules/.bin/oxlint").exists() {
        cmd!(sh, "npm install --silent --no-audit --no-fund --prefix {tools} {SCRIPT_TOOLS...}")
            .run()?;
    }
    let (_path, script) = (
        setup::push_path(sh, &tools.join("node_modules/.bin")),
        "breaker-agent/dashboard/dashboard.js",
    );
    cmd!(sh, "oxlint --deny-warnings {script}").run()?;
    Ok(cmd!(sh, "tsc --noEmit --allowJs --checkJs --strict --target es2022 --lib es2024,dom,dom.iterable {script}").run()?)
}
