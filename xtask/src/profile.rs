//! Profile-guided optimisation: an instrumented agent does a mix of work in the lab, and the compiler
//! lays the release out by its counts.
//!
//! A checked-in profile was rejected. It names functions by their hashes, so it would stop applying,
//! with no sign of that, as the code or the compiler changed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

use crate::{lab, setup, target_dir};

/// Set to `off`, it leaves the profile out. The build then needs no root, and takes half the time.
const SWITCH: &str = "BREAKER_PGO";

/// One build of the agent.
pub struct Stage {
    /// Cargo's target folder.
    pub target: PathBuf,
    /// For the compiler, on every crate. It may be empty.
    pub flag: String,
    /// For the compiler, on the last crate alone, where link-time optimisation happens.
    pub link_flags: &'static [&'static str],
}

impl Stage {
    /// A release with no profile.
    pub fn plain() -> Self {
        Self { target: target_dir(), flag: String::new(), link_flags: &[] }
    }
}

/// Calls `build` for each stage, and returns the binary of the last.
pub fn optimised(sh: &Shell, build: impl Fn(Stage) -> Result<PathBuf>) -> Result<PathBuf> {
    if sh.var(SWITCH).is_ok_and(|value| value.trim().eq_ignore_ascii_case("off")) {
        return build(Stage::plain());
    }
    let folder = sh.create_dir(target_dir().join("profile"))?;
    let (profile, record) = (folder.join("agent.profdata"), folder.join("trained"));
    let instrumented = build(Stage {
        // In a folder of its own it is never taken for a release.
        target: folder,
        flag: "-Cprofile-generate".into(),
        // Zig cannot link the counters' runtime. They are in each crate's code by then, so to
        // optimise the whole once more would only take minutes.
        link_flags: &["-Clinker=cc", "-Copt-level=0"],
    })?;
    // Each training gives other counts, and new counts would make cargo build everything again.
    let digest = format!("{:x}", Sha256::digest(sh.read_binary_file(&instrumented)?));
    if !sh.read_file(&record).is_ok_and(|trained| trained == digest) {
        train(sh, &instrumented, &profile).with_context(|| {
            format!("cannot train the release; {SWITCH}=off builds it without a profile")
        })?;
        sh.write_file(record, digest)?;
    }
    build(Stage {
        target: target_dir(),
        flag: format!("-Cprofile-use={}", profile.display()),
        // The counts for the few lines of the last crate were taken without optimisation, and do not fit.
        link_flags: &["-Cllvm-args=-no-pgo-warn-mismatch"],
    })
}

fn train(sh: &Shell, agent: &Path, profile: &Path) -> Result<()> {
    setup::packages(sh, &[setup::LAB, setup::LOAD].concat())?;
    let profdata = llvm_profdata(sh)?;
    let counts = sh.create_temp_dir()?;
    let counts = counts.path();
    let _file = sh.push_env("LLVM_PROFILE_FILE", counts.join("%p.profraw"));
    lab(sh, agent, "train", &[])?;
    // `--sparse` would drop the counts of zero, by which the compiler knows what to make small.
    Ok(cmd!(sh, "{profdata} merge --output {profile} {counts}").run()?)
}

/// It has to be of the compiler's own version of LLVM, since the format of the counts changes.
fn llvm_profdata(sh: &Shell) -> Result<PathBuf> {
    let library = PathBuf::from(cmd!(sh, "rustc --print target-libdir").read()?);
    let from_rustup = library.with_file_name("bin/llvm-profdata");
    if from_rustup.exists()
        || cmd!(sh, "rustup component add llvm-tools").ignore_stderr().run().is_ok()
    {
        return Ok(from_rustup);
    }
    let compiler = cmd!(sh, "rustc --version --verbose").read()?;
    let version =
        compiler.split_once("LLVM version: ").and_then(|(_, rest)| rest.split('.').next());
    let version = version.context("rustc does not name its version of LLVM")?;
    let (name, package) = (format!("llvm-{version}"), format!("llvm-tools={version}"));
    Ok(setup::conda(sh, &name, "bin/llvm-profdata", &[&package])?.join("bin/llvm-profdata"))
}
