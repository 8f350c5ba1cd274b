//! Formatting, lints and types, for every language here.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{ebpf, sbom::PREACT, setup, target_dir};

const SHELL_SCRIPTS: [&str; 10] = [
    ".ci/run",
    "deploy/debian/postinst",
    "deploy/debian/postrm",
    "deploy/debian/prerm",
    "deploy/github/finish.sh",
    "deploy/github/hold.sh",
    "deploy/github/install.sh",
    "deploy/github/start.sh",
    "tests/kubernetes/node.sh",
    "tests/qemu/init",
];
const SCRIPT_TOOLS: [&str; 3] = ["typescript@5.9.3", "@types/node@20.19.0", "oxlint@1.16.0"];

pub fn run(sh: &Shell, advisories: bool) -> Result<()> {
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

    setup::packages(sh, &["shellcheck"])?;
    cmd!(sh, "shellcheck {SHELL_SCRIPTS...}").run()?;
    pipelines_and_dependencies(sh, advisories)?;
    scripts(sh)
}

fn scripts(sh: &Shell) -> Result<()> {
    let preact = format!("preact@{PREACT}");
    let modules = setup::node_modules(sh, &[&SCRIPT_TOOLS[..], &[&preact]].concat())?;
    let _path = setup::push_path(sh, &modules.join(".bin"));
    ensure!(
        sh.read_file("breaker-agent/dashboard/vendor/preact.mjs")?
            == sh.read_file(modules.join("preact/dist/preact.mjs"))?,
        "the dashboard's vendor/preact.mjs is not that of {preact}; copy it from {}",
        modules.display()
    );
    let mut page = sh.read_dir("breaker-agent/dashboard")?;
    page.retain(|file| file.extension().is_some_and(|it| it == "js"));
    let (page, post, types) = (&page, "deploy/github/finish/post.cjs", modules.join("@types"));
    cmd!(sh, "oxlint --deny-warnings {page...} {post}").run()?;
    let check = || cmd!(sh, "tsc --noEmit --allowJs --checkJs --strict --skipLibCheck");
    check()
        .args(["--module", "node16", "--types", "node", post, "--typeRoots"])
        .arg(types)
        .run()?;
    let for_browser =
        "--target es2022 --module es2022 --moduleResolution bundler --lib es2024,dom,dom.iterable";
    Ok(check().args(for_browser.split(' ')).args(page).arg("--baseUrl").arg(&modules).run()?)
}

fn pipelines_and_dependencies(sh: &Shell, advisories: bool) -> Result<()> {
    let wanted = ["actionlint=1.7", "cargo-deny=0.19"];
    let tools = setup::conda(sh, "linters", "bin/cargo-deny", &wanted)?.join("bin");
    let workflows = sh.read_dir(".github/workflows")?;
    cmd!(sh, "{tools}/actionlint {workflows...} deploy/github/example.yml").run()?;
    let advisories = advisories.then_some("advisories");
    cmd!(sh, "{tools}/cargo-deny --locked check --hide-inclusion-graph licenses bans sources {advisories...}").run()?;

    let check = setup::python_tools(sh, &["check-jsonschema==0.35.0"])?.join("check-jsonschema");
    cmd!(sh, "{check} --builtin-schema github-actions action.yml deploy/github/finish/action.yml")
        .run()?;
    cmd!(sh, "{check} --builtin-schema compose-spec deploy/compose/compose.yaml").run()?;
    Ok(cmd!(sh, "{check} --builtin-schema gitlab-ci deploy/gitlab/breaker.yml").run()?)
}
