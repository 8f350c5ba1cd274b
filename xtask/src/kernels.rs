//! Runs the kernel tests on Debian's kernels, in QEMU, on pure cgroup v2.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{image, setup, target_dir};

/// Each series, and whether the agent gets only its two capabilities there. The older verifier is
/// the stricter one about that.
const BOOTS: [(&str, bool); 2] = [("6.1", true), ("6.12", false)];
/// The modules of the kernel tests that are about the kernel. The rest are about HTTP.
const SUITES: [&str; 11] = [
    "hooks::",
    "discovery::",
    "xdp::",
    "privileges::",
    "stalls::a_stalled_write",
    "stalls::a_connection_that_answers",
    "silence::a_postgresql",
    "learnt_names::a_hostile",
    "steering::a_failure_counts",
    "harm::a_clients_own",
    "harm::a_server_that_starts",
];
const PROGRAMS: [&str; 7] = ["curl", "dash", "mount", "ip", "nft", "setpriv", "unshare"];
const MODULES: [&str; 6] =
    ["veth", "nf_tables", "nft_reject_inet", "nft_quota", "crc32c_generic", "tcp_diag"];
/// `init` prints it if the tests passed.
const PASSED: &str = "kernel tests exited with 0";

pub fn run(sh: &Shell, agent: &Path, filters: &[String]) -> Result<()> {
    setup::packages(sh, &["busybox-static", "cpio", "kmod", "qemu-system-x86", "xz-utils"])?;
    let _path = setup::push_path(sh, "/usr/sbin:/sbin".as_ref());
    let filters = if filters.is_empty() { SUITES.join(" ") } else { filters.join(" ") };
    let mut machines = Vec::new();
    for (series, two_capabilities) in BOOTS {
        let kernel = fetch(sh, series)?;
        let [initramfs, log] =
            ["cpio", "log"].map(|kind| target_dir().join(format!("linux-{series}.{kind}")));
        let setting = if two_capabilities { "BREAKER_TEST_TWO_CAPABILITIES=1 " } else { "" };
        let tests =
            format!("{setting}exec /lab/deps/kernel --test-threads 2 --skip scan:: {filters}");
        pack(sh, &kernel, agent, &tests, &initramfs)?;
        let files = sh.read_dir(kernel.join("boot"))?;
        let image = files
            .iter()
            .find(|file| file.to_string_lossy().contains("vmlinuz"))
            .context("no vmlinuz")?;
        let boot = "console=ttyS0 quiet panic=-1 softlockup_panic=1 mitigations=off";
        // With a thread for each CPU, QEMU can loop for ever on code that the kernel is patching.
        let qemu = cmd!(
            sh,
            "timeout --foreground 900 qemu-system-x86_64 -accel tcg,thread=single -cpu max -smp 2 -m 1536 -nic none -display none -no-reboot -serial file:{log} -kernel {image} -initrd {initramfs} -append {boot}"
        );
        machines.push((series, log.clone(), Command::from(qemu)));
    }
    eprintln!("Running the tests in QEMU, which takes a few minutes");
    let running: Vec<_> =
        machines.iter_mut().map(|(.., qemu)| qemu.stdin(Stdio::null()).spawn()).collect();
    let endings: Vec<_> = running.into_iter().map(|qemu| qemu?.wait()).collect();
    for ((series, log, _), ending) in machines.iter().zip(endings) {
        let output = String::from_utf8_lossy(&sh.read_binary_file(log)?).into_owned();
        println!("{output}");
        ensure!(
            ending?.success() && output.contains(PASSED) && !output.contains("running 0 tests"),
            "the kernel tests failed on Linux {series}"
        );
    }
    Ok(())
}

/// The newest kernel of the series, unpacked.
fn fetch(sh: &Shell, series: &str) -> Result<PathBuf> {
    let folder = setup::cache()?.join(format!("linux-{series}"));
    if folder.exists() {
        return Ok(folder);
    }
    setup::update_package_lists(sh)?;
    let pattern = format!(r"^linux-image-{}\..*-cloud-amd64-unsigned$", series.replace('.', r"\."));
    let listing = cmd!(sh, "apt-cache search --names-only {pattern}").read()?;
    let numbers = |name: &&str| {
        name.split(|c: char| !c.is_ascii_digit())
            .filter_map(|part| part.parse().ok())
            .collect::<Vec<u32>>()
    };
    let package = listing.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
    let package = package.with_context(|| {
        format!(
            "apt knows no Linux {series}; this suite needs Debian 12's sources, security included"
        )
    })?;
    let download = sh.create_temp_dir()?;
    let _here = sh.push_dir(download.path());
    cmd!(sh, "apt-get -qq download {package}").run()?;
    let (debs, unpacked) =
        (sh.read_dir(".")?, sh.create_dir(folder.with_added_extension("partial"))?);
    cmd!(sh, "dpkg-deb --extract {debs...} {unpacked}").run()?;
    if !unpacked.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", unpacked.join("lib"))?;
    }
    let release = release_of(sh, &unpacked)?;
    cmd!(sh, "depmod --basedir {unpacked} {release}").run()?;
    std::fs::rename(unpacked, &folder)?;
    Ok(folder)
}

fn release_of(sh: &Shell, kernel: &Path) -> Result<String> {
    let modules =
        sh.read_dir(kernel.join("lib/modules"))?.pop().context("the kernel has no modules")?;
    Ok(modules.file_name().unwrap_or_default().to_string_lossy().into_owned())
}

fn pack(sh: &Shell, kernel: &Path, agent: &Path, command: &str, initramfs: &Path) -> Result<()> {
    let stage = sh.create_temp_dir()?;
    let stage = stage.path();
    let install = |from: &Path, to: &str| -> Result<()> {
        let to = stage.join(to.trim_start_matches('/'));
        Ok(cmd!(sh, "install -D {from} {to}").quiet().run()?)
    };
    let mut programs = vec![
        (agent.to_owned(), "lab/breaker-agent".to_owned()),
        (target_dir().join("debug/lab"), "lab/lab".into()),
        (test_binary(sh)?, "lab/deps/kernel".into()),
    ];
    for name in PROGRAMS {
        programs.push((cmd!(sh, "which {name}").read()?.into(), format!("usr/bin/{name}")));
    }
    for (from, to) in &programs {
        install(from, to)?;
        image::libraries(sh, from)?
            .iter()
            .try_for_each(|library| install(library, &library.to_string_lossy()))?;
    }
    install("/bin/busybox".as_ref(), "bin/busybox")?;
    install("tests/qemu/init".as_ref(), "init")?;
    sh.write_file(stage.join("command"), command)?;

    // Numbered, so that `init` loads each after those that it needs.
    let release = release_of(sh, kernel)?;
    let listing = cmd!(
        sh,
        "modprobe --dirname {kernel} --set-version {release} --show-depends --all {MODULES...}"
    )
    .read()?;
    let mut modules: Vec<&str> = Vec::new();
    for module in listing.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim) {
        if !modules.contains(&module) {
            let bytes =
                cmd!(sh, "xz --decompress --force --stdout {module}").quiet().output()?.stdout;
            sh.write_file(stage.join(format!("modules/{:02}.ko", modules.len())), bytes)?;
            modules.push(module);
        }
    }
    let _here = sh.push_dir(stage);
    cmd!(sh, "chmod 755 .").quiet().run()?;
    let files = cmd!(sh, "find .").read()?;
    Ok(cmd!(sh, "cpio --create --quiet --format newc --owner 0:0 --file {initramfs}")
        .stdin(files)
        .quiet()
        .run()?)
}

fn test_binary(sh: &Shell) -> Result<PathBuf> {
    let messages = cmd!(
        sh,
        "cargo test --locked --quiet --workspace --test kernel --no-run --message-format json"
    )
    .read()?;
    let messages =
        messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let mut built = messages.filter(|message| message["target"]["name"] == "kernel");
    built
        .find_map(|message| Some(message["executable"].as_str()?.into()))
        .context("cargo built no kernel tests")
}
