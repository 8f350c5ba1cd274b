//! Runs the kernel tests on Debian's kernels, in QEMU, on pure cgroup v2.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    debian::{self, BOOKWORM, BULLSEYE},
    portable::{self, Architecture},
    qemu::{self, Machine},
    setup, target_dir,
};

pub struct Boot {
    name: &'static str,
    architecture: Architecture,
    sources: &'static [&'static str],
    kernel: &'static str,
    /// The agent gets only its two capabilities, about which older verifiers are the stricter.
    two_capabilities: bool,
    /// The tests that need what this kernel lacks: XDP's helpers, MPTCP, or reading a socket's timeouts.
    lacks: &'static [&'static str],
}

impl Boot {
    fn skips(&self) -> Vec<&'static str> {
        [&[TOO_SLOW], self.lacks].concat()
    }
}

/// These dial thousands of addresses, which takes too long under emulation.
const TOO_SLOW: &str = "scan::";

const LINUX_6_1: Boot = Boot {
    name: "linux-6.1",
    architecture: Architecture::Amd64,
    sources: BOOKWORM,
    kernel: "linux-image-cloud-amd64",
    two_capabilities: true,
    lacks: &[],
};
pub const AMD64: &[Boot] = &[
    Boot {
        name: "linux-5.10",
        sources: BULLSEYE,
        lacks: &[
            "xdp::",
            "privileges::doctor_sees",
            "an_mptcp_socket",
            "discovery::a_released_handshake",
            "stalls::a_stalled_write",
            "stalls::a_connection_that_answers",
            "flows::a_write_on_a_pooled",
        ],
        ..LINUX_6_1
    },
    LINUX_6_1,
    Boot {
        name: "linux-6.12",
        kernel: "linux-image-6.12-cloud-amd64",
        two_capabilities: false,
        ..LINUX_6_1
    },
];
pub const ARM64: &[Boot] = &[Boot {
    name: "linux-6.1-arm64",
    architecture: Architecture::Arm64,
    kernel: "linux-image-cloud-arm64",
    ..LINUX_6_1
}];

/// The modules of the kernel tests that are about the kernel. The rest are about HTTP.
const SUITES: [&str; 20] = [
    "callers::a_refused_job",
    "hooks::",
    "discovery::",
    "job_limits::",
    "xdp::",
    "privileges::",
    "rewrite::",
    "reports::a_lone_client",
    "stalls::a_stalled_write",
    "stalls::a_connection_that_answers",
    "flows::a_download_whose",
    "flows::a_write_on_a_pooled",
    "max_wait::the_key_ends",
    "recovery::a_listed_upstream_is",
    "silence::a_postgresql",
    "learnt_names::a_hostile",
    "steering::a_failure_counts",
    "harm::a_clients_own_close",
    "harm::a_clients_own_ways",
    "harm::a_server_that_starts",
];
const USERLAND: [&str; 7] =
    ["busybox-static", "curl", "dash", "iproute2", "mount", "nftables", "util-linux"];
const MODULES: [&str; 6] =
    ["veth", "nf_tables", "nft_reject_inet", "nft_quota", "crc32c_generic", "tcp_diag"];

/// Fails if a list above names a test that is no longer there. The test harness takes a filter that
/// matches nothing without complaint, so a renamed test would silently stop running in QEMU.
pub fn check_lists(sh: &Shell) -> Result<()> {
    let binary = qemu::test_binary(cmd!(sh, "cargo build --quiet --locked --workspace"), "kernel")?;
    let listing = cmd!(sh, "{binary} --list --format terse").read()?;
    let tests = Vec::from_iter(listing.lines().filter_map(|line| line.strip_suffix(": test")));
    let lacked = AMD64.iter().chain(ARM64).flat_map(|boot| boot.lacks);
    check_filters(SUITES.iter().chain(lacked).chain([&TOO_SLOW]).copied(), &tests)
}

fn check_filters<'a>(filters: impl IntoIterator<Item = &'a str>, tests: &[&str]) -> Result<()> {
    for filter in filters {
        let count = tests.iter().filter(|test| test.contains(filter)).count();
        ensure!(count > 0, "no kernel test matches {filter}; correct its list in {}", file!());
        ensure!(
            count == 1 || filter.ends_with("::"),
            "{count} tests match {filter}, so list each in {}",
            file!()
        );
    }
    Ok(())
}

/// For each of these machines, a line that names the listed tests which it leaves out.
pub fn skipped_on(boots: &[Boot]) -> impl Iterator<Item = String> {
    boots.iter().map(|boot| format!("on {}: {}", boot.name, boot.skips().join(" ")))
}

/// `image` is the container image's tree, which has to be enough for the agent to start.
pub fn run(sh: &Shell, boots: &[Boot], image: &Path, filters: &[String]) -> Result<()> {
    setup::packages(sh, &["cpio", "kmod", "xz-utils"])?;
    let _path = setup::push_path(sh, "/usr/sbin:/sbin".as_ref());
    let filters = if filters.is_empty() { SUITES.join(" ") } else { filters.join(" ") };
    let machines = boots.iter().map(|boot| prepare(sh, boot, image, &filters));
    qemu::run(sh, &mut machines.collect::<Result<Vec<_>>>()?)
}

fn prepare(sh: &Shell, boot: &Boot, image: &Path, filters: &str) -> Result<Machine> {
    let &Boot { name, architecture, .. } = boot;
    let stage = sh.create_temp_dir()?;
    let stage = stage.path();
    let userland = debian::unpacked(sh, BOOKWORM, architecture, &USERLAND)?;
    cmd!(sh, "cp -a {userland}/. {stage}").quiet().run()?;
    cmd!(sh, "cp -a {image} {stage}/image").quiet().run()?;

    let (build, folder) = if architecture == Architecture::HOST {
        (cmd!(sh, "cargo build --locked --workspace"), target_dir())
    } else {
        let build =
            portable::cargo(sh, architecture, "build")?.args(["-p", "breaker-tests", "--bins"]);
        (build, target_dir().join(architecture.triple()))
    };
    let files = [
        (qemu::test_binary(build, "kernel")?, "lab/deps/kernel"),
        (folder.join("debug/lab"), "lab/lab"),
        (image.join("usr/bin/breaker-agent"), "lab/breaker-agent"),
        ("tests/qemu/init".into(), "init"),
    ];
    for (from, to) in files {
        cmd!(sh, "install -D {from} {stage}/{to}").quiet().run()?;
    }
    let setting = if boot.two_capabilities { "BREAKER_TEST_TWO_CAPABILITIES=1" } else { "" };
    let skipped: String = boot.skips().iter().map(|test| format!("--skip {test} ")).collect();
    sh.write_file(
        stage.join("command"),
        format!(
            "chroot /image /usr/bin/breaker-agent --version && \
             {setting} exec /lab/deps/kernel --test-threads 2 {skipped}{filters}"
        ),
    )?;

    let kernel = debian::unpacked(sh, boot.sources, architecture, &[boot.kernel])?;
    let files = sh.read_dir(kernel.join("boot"))?;
    let release = files.iter().find_map(|it| it.file_name()?.to_str()?.strip_prefix("vmlinuz-"));
    let release = release.context("no vmlinuz")?;
    add_modules(sh, &kernel, release, stage)?;
    let initramfs = target_dir().join(format!("{name}.cpio"));
    let here = sh.push_dir(stage);
    cmd!(sh, "chmod 755 .").quiet().run()?;
    cmd!(sh, "cpio --create --quiet --format newc --owner 0:0 --file {initramfs}")
        .stdin(cmd!(sh, "find .").read()?)
        .quiet()
        .run()?;
    drop(here);
    let vmlinuz = kernel.join(format!("boot/vmlinuz-{release}"));
    Machine::new(sh, name, architecture, [&vmlinuz, &initramfs], "")
}

/// They are numbered, so that `init` loads each after those that it needs.
fn add_modules(sh: &Shell, kernel: &Path, release: &str, stage: &Path) -> Result<()> {
    let in_usr = kernel.join("usr/lib/modules").join(release).exists();
    let base = if in_usr { kernel.join("usr") } else { kernel.into() };
    cmd!(sh, "depmod --basedir {base} {release}").quiet().run()?;
    let listing = cmd!(
        sh,
        "modprobe --dirname {base} --set-version {release} --show-depends --all {MODULES...}"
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
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_that_matches_no_test_is_named() {
        let tests = ["xdp::a_syn_is_reset", "xdp::a_syn_passes"];
        check_filters(["xdp::", "xdp::a_syn_is"], &tests).unwrap();
        assert!(check_filters(["xdp::a_syn"], &tests).is_err());
        let error = check_filters(["xdp::", "xdp::an_ack"], &tests).unwrap_err();
        assert!(error.to_string().contains("xdp::an_ack"));
    }
}
