//! Each way to install, outside the checkout, and then the main job.

mod pipelines;

use std::{
    fs,
    os::unix::net::UnixDatagram,
    path::{Path, PathBuf},
    process::Command,
};

use breaker_tests::*;

const SERVER: &str = "192.0.2.10:80";
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

fn runs_the_main_job(lab: &Lab, binary: &Path) {
    let _server = Server::start(SERVER);
    lab.black_hole(SERVER);
    let job = format!(
        "for try in 1 2 3 4 5 6; do curl -sm 0.7 http://{SERVER}/; echo $?; sleep 0.1; done"
    );
    let mut command = Lab::command_in(&lab.cgroup, binary);
    let (_, codes, errors) = run(command.args(["exec", "--", "sh", "-c", &job]).current_dir("/"));
    assert_eq!(codes, "28\n28\n28\n28\n28\n7\n", "five time out, and then it is refused\n{errors}");
}

fn has_its_extras(prefix: &Path) {
    for file in [
        "lib/systemd/system/breaker-agent.service",
        "share/man/man1/breaker-agent.1.gz",
        "share/bash-completion/completions/breaker-agent",
    ] {
        assert!(fs::metadata(prefix.join(file)).is_ok_and(|file| file.len() > 100), "{file}");
    }
}

/// This root has no libc or shell of its own, and a slim image's dpkg would leave the man pages out.
fn dpkg(root: &Path, action: &str) {
    sh(&format!(
        "dpkg --root {root:?} --log /dev/null --force-depends --force-script-chrootless --path-include '*' {action}"
    ));
}

fn install_deb(lab: &Lab) -> PathBuf {
    let root = lab.path("root");
    lab.write("root/var/lib/dpkg/status", "");
    dpkg(&root, &format!("--install {}/*_{ARCHITECTURE}.deb", variable("DIST")));
    root
}

#[test]
fn the_deb_runs_the_main_job() {
    let lab = Lab::new();
    let prefix = install_deb(&lab).join("usr");
    has_its_extras(&prefix);
    runs_the_main_job(&lab, &prefix.join("bin/breaker-agent"));
    let plugin = prefix.join("bin/kubectl-breaker");
    assert_contains!(sh(&format!("{plugin:?} --help")), "kubectl breaker status");
}

#[test]
fn lintian_finds_no_fault_in_the_deb() {
    sh(&format!(
        "lintian --allow-root --fail-on error,warning {}/*_{ARCHITECTURE}.deb",
        variable("DIST")
    ));
}

#[test]
fn the_agents_state_outlasts_a_removal_but_not_a_purge() {
    let lab = Lab::new();
    let root = install_deb(&lab);
    let state = lab.write("root/var/lib/private/breaker/state.json", "{}");
    std::os::unix::fs::symlink("private/breaker", root.join("var/lib/breaker")).unwrap();
    dpkg(&root, "--remove breaker-agent");
    assert!(state.exists());
    dpkg(&root, "--purge breaker-agent");
    assert_eq!(sh(&format!("find {root:?} -name '*breaker*'")), "");
}

#[test]
fn the_tarball_runs_the_main_job() {
    let lab = Lab::new();
    let prefix = lab.path("prefix");
    sh(&format!(
        "mkdir {prefix:?}; tar -C {prefix:?} --strip-components 1 -xzf {}/*-{ARCHITECTURE}.tar.gz",
        variable("DIST")
    ));
    has_its_extras(&prefix);
    runs_the_main_job(&lab, &prefix.join("bin/breaker-agent"));
}

#[test]
fn the_binary_asks_for_no_glibc_newer_than_ubuntu_20_04s() {
    let lab = Lab::new();
    let headers = sh(&format!("objdump -p {:?}", install_deb(&lab).join("usr/bin/breaker-agent")));
    let minor = |word: &str| word.strip_prefix("GLIBC_2.")?.split('.').next()?.parse::<u32>().ok();
    let newest = headers.split_whitespace().filter_map(minor).max().unwrap();
    assert!(newest <= 31, "it needs glibc 2.{newest}");
}

#[test]
fn the_checksums_cover_every_file_and_the_sbom_and_the_image_can_be_read() {
    let in_dist = |script: &str| sh(&format!("cd {}; {script}", variable("DIST")));
    assert_eq!(
        in_dist("sha256sum --check SHA256SUMS | cut -d: -f1 | sort"),
        in_dist("ls breaker* | sort")
    );
    let sbom: serde_json::Value = serde_json::from_str(&in_dist("cat *.cdx.json")).unwrap();
    let has =
        |name: &str| sbom["components"].as_array().unwrap().iter().any(|it| it["name"] == name);
    assert_eq!(["hyper", "aya-ebpf", "proptest"].map(has), [true, true, false]);
    assert_contains!(in_dist("skopeo inspect oci-archive:$(ls *-image.tar)"), ARCHITECTURE);
}

/// Here the lab's binary is the one that `cargo install --git` made.
#[test]
fn cargo_install_runs_the_main_job() {
    let lab = Lab::new();
    assert_contains!(variable("BREAKER_BIN"), "installed");
    runs_the_main_job(&lab, &lab.binary);
}

#[test]
fn systemd_accepts_the_unit_and_hears_when_the_agent_is_ready() {
    let lab = Lab::new();
    let root = install_deb(&lab);
    let analyze = |arguments: &[&str]| {
        run(Command::new("systemd-analyze")
            .arg("--root")
            .arg(&root)
            .args(arguments)
            .arg("breaker-agent.service"))
    };
    assert_eq!(
        analyze(&["verify", "--man=no", "--recursive-errors=no"]),
        (0, String::new(), String::new())
    );
    let (code, report, errors) = analyze(&["security", "--offline=yes", "--threshold=30"]);
    assert_eq!(code, 0, "{report}{errors}");

    let notices = UnixDatagram::bind(lab.path("notify")).unwrap();
    notices.set_read_timeout(Some(PATIENCE)).unwrap();
    sh(&format!("chmod 777 {:?}", lab.path("notify")));
    let config = fs::read_to_string(root.join("etc/breaker/breaker.toml")).unwrap();
    let config = config.replace("\"host\"", &format!("{:?}", lab.guarded));
    assert!(!config.contains("host"), "the machine's own cgroup must be left alone");
    let _agent = lab.agent_with(&config, Launch::TwoCapabilities, |command| {
        command.env("NOTIFY_SOCKET", lab.path("notify"));
    });
    let mut notice = [0; 64];
    let length = notices.recv(&mut notice).unwrap();
    assert_eq!(&notice[..length], b"READY=1\n");
}
