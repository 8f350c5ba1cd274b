//! Lets CI leave out a slow suite while the files that it is about stay as they were when it last
//! passed. The digest of those files is checked in, so this needs no history and no cache.

use anyhow::Result;
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

pub struct Slow {
    name: &'static str,
    inputs: &'static [&'static str],
}

/// All that speaks to the kernel, and all that builds and boots the machines. The same tests run on
/// the host's kernel whatever has changed.
const KERNEL_FACING: &[&str] = &[
    "Cargo.lock",
    "Cargo.toml",
    "breaker-agent/bpf",
    "breaker-agent/src/bpf",
    "breaker-agent/src/net/dialer.rs",
    "breaker-agent/src/sources/connections",
    "tests/qemu",
    "xtask/src",
];
pub const KERNELS: Slow = Slow { name: "kernels", inputs: KERNEL_FACING };
pub const ARM64: Slow = Slow { name: "arm64", inputs: KERNEL_FACING };
/// All that deals with systemd, dpkg or Docker.
pub const MACHINE: Slow = Slow {
    name: "machine",
    inputs: &[
        "Cargo.lock",
        "breaker-agent/src/bpf",
        "breaker-agent/src/cli/exec",
        "breaker-agent/src/cli/run.rs",
        "breaker-agent/src/observe/socket.rs",
        "deploy/compose",
        "deploy/debian",
        "deploy/systemd",
        "tests/machine",
        "xtask/src",
    ],
};

impl Slow {
    /// Runs `suite`, unless it is `optional` and has passed on these files. A `whole` run is recorded.
    pub fn run(
        &self,
        sh: &Shell,
        optional: bool,
        whole: bool,
        suite: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (record, digest) = (format!(".ci/passed/{}", self.name), self.digest(sh)?);
        if optional && sh.read_file(&record).is_ok_and(|passed| passed == digest) {
            eprintln!("Leaving out --{}: its files are those that {record} records.", self.name);
            return Ok(());
        }
        suite()?;
        if whole {
            sh.write_file(record, digest)?;
        }
        Ok(())
    }

    fn digest(&self, sh: &Shell) -> Result<String> {
        let inputs = self.inputs;
        let listing = cmd!(sh, "find {inputs...} -type f").read()?;
        let mut files: Vec<_> = listing.lines().collect();
        files.sort_unstable();
        let mut digest = Sha256::new();
        for file in files {
            digest.update(file);
            digest.update(Sha256::digest(sh.read_binary_file(file)?));
        }
        Ok(format!("{:x}\n", digest.finalize()))
    }
}
