//! Runs the tests. The default is quick; suites that need big outside programs have flags.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{build_debug, build_release, dist, image, kernels, setup, target_dir};

/// The tests mostly wait for timers, so more of them can run than there are cores.
const THREADS: &str = "6";

#[derive(clap::Args)]
pub struct Options {
    /// curl, pip, npm, cargo, skopeo, nghttp2, gRPC, Python, Node and Java, with nginx and a registry
    #[arg(long)]
    clients: bool,
    /// The dashboard, in headless Chromium
    #[arg(long)]
    browser: bool,
    /// The metrics and the alert rules, with promtool
    #[arg(long)]
    monitoring: bool,
    /// The kernel tests on Debian's Linux 6.1 and 6.12, in QEMU
    #[arg(long)]
    kernels: bool,
    /// The sidecar, and the Helm chart, on a one-node cluster
    #[arg(long)]
    kubernetes: bool,
    /// The .deb, the tarball and `cargo install --git`
    #[arg(long)]
    packages: bool,
    /// The default tests, and every suite above
    #[arg(long)]
    all: bool,
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let Options { clients, browser, monitoring, kernels, kubernetes, packages, all, ref filters } =
        *options;
    setup::packages(sh, setup::LAB)?;
    let agent = build_debug(sh)?;
    let suite = |name: &str, threads: &str, agent: &Path, variables: &[String]| -> Result<()> {
        let runner = [
            setup::as_root(),
            vec![format!("BREAKER_BIN={}", agent.display())],
            variables.to_vec(),
        ]
        .concat();
        let runner = format!("target.'cfg(all())'.runner={}", serde_json::to_string(&runner)?);
        Ok(cmd!(sh, "cargo test --locked --workspace --config {runner} --test {name} -- --test-threads {threads} {filters...}").quiet().run()?)
    };
    if all || !(clients || browser || monitoring || kernels || kubernetes || packages) {
        cmd!(sh, "cargo test --locked --workspace --lib --test rules --test cli --test imports -- {filters...}")
            .run()?;
        suite("kernel", THREADS, &agent, &[])?;
    }
    if all || clients {
        let more = [
            "default-jdk-headless",
            "docker-registry",
            "nghttp2-client",
            "python3-grpcio",
            "skopeo",
        ];
        setup::packages(sh, &[setup::CLIENTS, &more].concat())?;
        suite("clients", "2", &agent, &[])?;
    }
    if all || browser {
        setup::packages(sh, &["chromium", "chromium-driver", "fonts-dejavu-core"])?;
        suite(
            "browser",
            "1",
            &agent,
            &[format!(
                "SCREENSHOTS={}",
                sh.create_dir(target_dir().join("screenshots"))?.display()
            )],
        )?;
    }
    if all || monitoring {
        setup::packages(sh, &["prometheus"])?;
        suite("monitoring", "2", &agent, &[])?;
    }
    if all || kernels {
        kernels::run(sh, &build_release(sh)?, filters)?;
    }
    if all || kubernetes {
        setup::packages(
            sh,
            &[
                "busybox-static",
                "containerd",
                "containernetworking-plugins",
                "iptables",
                "openssl",
                "runc",
            ],
        )?;
        let programs = [
            "kubernetes-server=1.34",
            "kubernetes-node=1.34",
            "kubernetes-client=1.34",
            "kubernetes-helm",
            "etcd",
        ];
        let tools = setup::conda(sh, "kubernetes-1.34", "bin/helm", &programs)?.join("bin");
        let variables = [
            format!("K8S_BIN={}", tools.display()),
            format!("BREAKER_IMAGE={}", image::build(sh)?.display()),
        ];
        suite("kubernetes", "1", &agent, &variables)?;
    }
    if all || packages {
        setup::packages(sh, &["git", "systemd"])?;
        dist::build(sh)?;
        let installed = dist::install_from_git(sh)?;
        suite("packages", "2", &installed, &[format!("DIST={}", dist::folder().display())])?;
    }
    Ok(())
}
