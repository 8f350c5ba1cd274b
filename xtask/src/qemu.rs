//! Boots machines in QEMU, with no network, and judges them by what their consoles say.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{portable::Architecture, setup, target_dir};

/// A machine prints it if its tests passed.
const PASSED: &str = "the tests exited with 0";

pub struct Machine {
    name: String,
    log: PathBuf,
    pub qemu: Command,
}

impl Machine {
    /// `parameters` are more of the kernel's.
    pub fn new(
        sh: &Shell,
        name: &str,
        architecture: Architecture,
        [kernel, initrd]: [&Path; 2],
        parameters: &str,
    ) -> Result<Self> {
        let (package, console, model) = match architecture {
            Architecture::Amd64 => ("qemu-system-x86", "ttyS0", &["-cpu", "max"][..]),
            Architecture::Arm64 => {
                ("qemu-system-arm", "ttyAMA0", &["-machine", "virt", "-cpu", "neoverse-n1"][..])
            }
        };
        setup::packages(sh, &[package])?;
        let (log, machine) = (target_dir().join(format!("{name}.log")), architecture.machine());
        let boot = format!(
            "console={console} quiet panic=-1 softlockup_panic=1 mitigations=off {parameters}"
        );
        // With a thread for each CPU, QEMU can loop for ever on code that the kernel is patching.
        let qemu = cmd!(
            sh,
            "timeout --foreground 900 qemu-system-{machine} {model...} -accel tcg,thread=single -smp 2 -m 2048 -nic none -display none -no-reboot -serial file:{log} -kernel {kernel} -initrd {initrd} -append {boot}"
        );
        Ok(Self { name: name.into(), qemu: qemu.into(), log })
    }
}

/// Runs as many at a time as there are cores.
pub fn run(sh: &Shell, machines: &mut [Machine]) -> Result<()> {
    eprintln!("Running the tests in QEMU, which takes a few minutes");
    for batch in machines.chunks_mut(std::thread::available_parallelism()?.get()) {
        let running: Vec<_> =
            batch.iter_mut().map(|it| it.qemu.stdin(Stdio::null()).spawn()).collect();
        let endings: Vec<_> = running.into_iter().map(|qemu| qemu?.wait()).collect();
        for (Machine { name, log, .. }, ending) in batch.iter().zip(endings) {
            let output = String::from_utf8_lossy(&sh.read_binary_file(log)?).into_owned();
            println!("{output}");
            ensure!(
                ending?.success() && output.contains(PASSED) && !output.contains("running 0 tests"),
                "the tests failed on {name}"
            );
        }
    }
    Ok(())
}

/// Has `cargo_build` make a suite's program, and returns its path.
pub fn test_binary(cargo_build: Cmd<'_>, suite: &str) -> Result<PathBuf> {
    let messages =
        cargo_build.args(["--test", suite, "--message-format=json-render-diagnostics"]).read()?;
    let messages =
        messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let mut built = messages.filter(|message| message["target"]["name"] == suite);
    built
        .find_map(|message| Some(message["executable"].as_str()?.into()))
        .with_context(|| format!("cargo built no {suite} tests"))
}
