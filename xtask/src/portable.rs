//! Builds programs that run on other machines: for either architecture, and for an old glibc.
//!
//! Zig is the linker and the C compiler, since it carries the symbols of every glibc for every
//! architecture. Building inside an old distribution would take a container, and emulation for arm64.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::{
    ebpf,
    profile::{self, Stage},
    setup,
};

/// That of RHEL 8 and Debian 10, and older than Ubuntu 20.04's.
pub const GLIBC: &str = "2.28";
const PROFILE: &str = "release-lto";
const TOOLS: [&str; 2] = ["cargo-zigbuild==0.24.1", "ziglang==0.17.1"];

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];

    /// As Debian and OCI have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As the kernel and QEMU have it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }
}

/// The binary that a release ships. Only one that can run on this machine can be trained.
pub fn agent(sh: &Shell, architecture: Architecture) -> Result<PathBuf> {
    ebpf::refresh(sh)?;
    let build = |stage: Stage| {
        cargo(sh, architecture, "rustc")?
            .args([
                "--profile",
                PROFILE,
                "--package",
                "breaker-agent",
                "--bin",
                "breaker-agent",
                "--",
            ])
            .args(stage.link_flags)
            .env("CARGO_TARGET_DIR", &stage.target)
            .env("CARGO_ENCODED_RUSTFLAGS", stage.flag)
            .run()?;
        Ok(stage.target.join(architecture.triple()).join(PROFILE).join("breaker-agent"))
    };
    if architecture == Architecture::HOST {
        profile::optimised(sh, build)
    } else {
        build(Stage::plain())
    }
}

/// One of cargo's commands that compile, for that architecture.
pub fn cargo<'a>(sh: &'a Shell, architecture: Architecture, command: &str) -> Result<Cmd<'a>> {
    let tools = setup::python_tools(sh, &TOOLS)?;
    let (program, triple) = (tools.join("cargo-zigbuild"), architecture.triple());
    let command = cmd!(sh, "{program} {command} --locked --target {triple}.{GLIBC}")
        .env("CARGO_ZIGBUILD_PYTHON_PATH", tools.join("python3"));
    let library = cmd!(sh, "rustc --print target-libdir --target {triple}").read()?;
    if Path::new(&library).exists()
        || cmd!(sh, "rustup target add {triple}").ignore_stderr().run().is_ok()
    {
        return Ok(command);
    }
    // Where rustup cannot fetch the standard library, it is built from its sources.
    Ok(command
        .arg("-Zbuild-std=std,panic_abort")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", ebpf::rust_sources(sh)?))
}
