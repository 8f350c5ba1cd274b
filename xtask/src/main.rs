//! Set-up, build, test, demo, benchmark and packaging. Each task installs what it needs.

mod deb;
mod debian;
mod dist;
mod ebpf;
mod image;
mod kernels;
mod lint;
mod machine;
mod passed;
mod portable;
mod profile;
mod qemu;
mod sbom;
mod setup;
mod test;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::Parser;
use portable::Architecture;
use xshell::{Shell, cmd};

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Build target/release/breaker-agent, and first the eBPF object if its sources have changed
    Build,
    /// Rebuild the eBPF object from its sources
    Ebpf {
        /// Change nothing, but fail unless the checked-in object has the same instructions
        #[arg(long)]
        verify: bool,
    },
    /// Run the tests. Those on the real kernel use sudo
    Test(test::Options),
    /// Run rustfmt, clippy and the other languages' linters on everything
    Lint {
        /// Also look for security advisories, which fetches their database
        #[arg(long)]
        advisories: bool,
    },
    /// Show an upstream dying and recovering, in a network namespace and cgroup of its own
    Demo,
    /// Measure the agent beside its peers
    Bench(Passed),
    /// Run a seeded storm of faults, and check the agent's promises throughout
    Soak(Passed),
    /// Fuzz the parsers with cargo fuzz
    Fuzz {
        /// For each target
        #[arg(long, default_value = "60")]
        seconds: String,
    },
    /// Make an OCI image in target/dist, without a daemon or a base image
    Image(Architectures),
    /// Make a release in target/dist: tarballs, .debs, the image, an SBOM and checksums
    Dist(Architectures),
}

#[derive(clap::Args)]
struct Architectures {
    /// Build only for this one
    #[arg(long = "architecture", value_name = "NAME", default_values = ["amd64", "arm64"])]
    wanted: Vec<Architecture>,
}

/// Options that the `lab` program parses.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct Passed {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

fn main() -> Result<()> {
    forget_own_package();
    let task = Task::parse();
    let sh = &Shell::new()?;
    sh.change_dir(root());
    match task {
        Task::Build => build_release(sh).map(drop),
        Task::Ebpf { verify: true } => ebpf::verify(sh),
        Task::Ebpf { verify: false } => ebpf::rebuild(sh),
        Task::Test(options) => test::run(sh, &options),
        Task::Lint { advisories } => lint::run(sh, advisories),
        Task::Demo => {
            setup::packages(sh, setup::LAB)?;
            lab(sh, &build_debug(sh)?, "demo", &[])
        }
        Task::Bench(passed) => {
            setup::packages(
                sh,
                &[
                    setup::LAB,
                    setup::CLIENTS,
                    &["default-jdk-headless", "golang-go", "postgresql"],
                    setup::LOAD,
                    &["haproxy"],
                ]
                .concat(),
            )?;
            lab(sh, &portable::agent(sh, Architecture::HOST)?, "bench", &passed.arguments)
        }
        Task::Soak(passed) => {
            setup::packages(sh, setup::LAB)?;
            lab(sh, &portable::agent(sh, Architecture::HOST)?, "soak", &passed.arguments)
        }
        Task::Fuzz { seconds } => fuzz(sh, &seconds),
        Task::Image(it) => image::build(sh, &it.wanted).map(drop),
        Task::Dist(it) => dist::build(sh, &it.wanted),
    }
}

/// `cargo run` sets these. ring's build script watches them, so with them a plain `cargo build` and
/// ours would each rebuild what the other had built.
#[allow(unsafe_code)]
fn forget_own_package() {
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|ours| name.to_string_lossy().starts_with(ours))
        {
            // SAFETY: there is no other thread yet.
            unsafe { std::env::remove_var(name) };
        }
    }
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

fn target_dir() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Builds the agent and the lab, and returns the agent's path.
fn build_debug(sh: &Shell) -> Result<PathBuf> {
    ebpf::refresh(sh)?;
    // With the tests, so that every task asks for the same features and shares one build.
    cmd!(sh, "cargo build --locked --workspace --bins --tests").run()?;
    Ok(target_dir().join("debug/breaker-agent"))
}

fn build_release(sh: &Shell) -> Result<PathBuf> {
    ebpf::refresh(sh)?;
    cmd!(sh, "cargo build --locked --release --package breaker-agent").run()?;
    Ok(target_dir().join("release/breaker-agent"))
}

/// Runs the `lab` program of the tests' crate, as root.
fn lab(sh: &Shell, agent: &Path, program: &str, arguments: &[OsString]) -> Result<()> {
    build_debug(sh)?;
    let mut command = setup::root_command(sh).arg(format!("BREAKER_BIN={}", agent.display()));
    command = command.arg(target_dir().join("debug/lab")).arg(program);
    Ok(command.args(arguments).run()?)
}

fn fuzz(sh: &Shell, seconds: &str) -> Result<()> {
    let tools = setup::cargo_tool(sh, "cargo-fuzz", "0.13.1")?;
    let _path = setup::push_path(sh, &tools);
    for target in ["config", "location", "dns"] {
        let corpus = sh.create_dir(format!("fuzz/corpus/{target}"))?;
        // The parsers have no `unsafe`, so a sanitizer would only slow the search.
        cmd!(sh, "cargo fuzz run --sanitizer none {target} {corpus} examples -- -max_total_time={seconds} -dict=fuzz/words.dict").run()?;
    }
    Ok(())
}
