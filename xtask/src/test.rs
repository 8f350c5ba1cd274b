//! Runs the tests. The default is quick; suites that need big outside programs have flags.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{
    build_debug, dist, image, kernels, machine, passed, portable::Architecture, setup, target_dir,
};

/// The tests mostly wait for timers, so more of them can run than there are cores.
const THREADS: &str = "8";

#[derive(clap::Args)]
pub struct Options {
    /// curl, the package managers, skopeo, nghttp2, gRPC, Python, Node and Java, with nginx and a registry
    #[arg(long)]
    clients: bool,
    /// The dashboard, in headless Chromium, with an accessibility check
    #[arg(long)]
    browser: bool,
    /// The metrics, the alert rules and the Grafana dashboard's queries, with Prometheus and Alertmanager
    #[arg(long)]
    monitoring: bool,
    /// The kernel tests on Debian's Linux 5.10, 6.1 and 6.12, in QEMU
    #[arg(long)]
    kernels: bool,
    /// The release for arm64, and the kernel tests with it, in QEMU
    #[arg(long)]
    arm64: bool,
    /// The .deb, the unit, Compose and the Docker recipe, on Debian in QEMU
    #[arg(long)]
    machine: bool,
    /// The sidecar, the Helm chart and `kubectl breaker`, on clusters of one and two nodes
    #[arg(long)]
    kubernetes: bool,
    /// The .deb, the tarball, `cargo install --git`, the GitHub Action and the GitLab template
    #[arg(long)]
    packages: bool,
    /// The default tests, and every suite above
    #[arg(long)]
    all: bool,
    /// With --all, leave out a suite in QEMU if its inputs are as when it last passed
    #[arg(long, requires = "all")]
    changed: bool,
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let Options { clients, browser, monitoring, kernels, kubernetes, packages, all, .. } = *options;
    let Options { arm64, machine, changed, ref filters, .. } = *options;
    let host = [Architecture::HOST];
    setup::packages(sh, setup::LAB)?;
    let agent = build_debug(sh)?;
    kernels::check_lists(sh)?;
    let mut skipped = Vec::new();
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
    if all
        || !(clients
            || browser
            || monitoring
            || kernels
            || kubernetes
            || packages
            || arm64
            || machine)
    {
        let plain = plain_suites(sh)?;
        cmd!(sh, "cargo test --locked --workspace --lib --bins {plain...} -- {filters...}")
            .run()?;
        suite("kernel", THREADS, &agent, &[])?;
    }
    if all || clients {
        let more = [
            "default-jdk-headless",
            "docker-registry",
            "golang-go",
            "maven",
            "mariadb-server",
            "nghttp2-client",
            "postgresql",
            "python3-grpcio",
            "skopeo",
        ];
        setup::packages(sh, &[setup::CLIENTS, &more].concat())?;
        suite("clients", "2", &agent, &package_managers(sh)?)?;
    }
    if all || browser {
        setup::packages(sh, &["chromium", "chromium-driver", "fonts-dejavu-core"])?;
        let axe = setup::node_modules(sh, &["axe-core@4.14.1"])?.join("axe-core/axe.min.js");
        let screenshots = sh.create_dir(target_dir().join("screenshots"))?;
        let variables =
            [format!("SCREENSHOTS={}", screenshots.display()), format!("AXE={}", axe.display())];
        suite("browser", "1", &agent, &variables)?;
    }
    if all || monitoring {
        setup::packages(sh, &["prometheus", "prometheus-alertmanager"])?;
        suite("monitoring", "2", &agent, &[])?;
    }
    if all || kernels {
        let left_out = passed::KERNELS.run(sh, changed && !kernels, filters.is_empty(), || {
            skipped.extend(kernels::skipped_on(kernels::AMD64));
            kernels::run(sh, kernels::AMD64, &image::unpacked(sh, Architecture::Amd64)?, filters)
        })?;
        skipped.extend(left_out);
    }
    if all || kubernetes {
        setup::packages(
            sh,
            &[
                "busybox-static",
                "containerd",
                "containernetworking-plugins",
                "docker-registry",
                "iptables",
                "openssl",
                "runc",
                "skopeo",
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
            format!("BREAKER_IMAGE={}", image::build(sh, &host)?.display()),
        ];
        suite("kubernetes", "1", &agent, &variables)?;
    }
    if all || packages {
        setup::packages(
            sh,
            &[
                "binutils",
                "busybox-static",
                "git",
                "lintian",
                "nginx-light",
                "npm",
                "skopeo",
                "systemd",
            ],
        )?;
        dist::build(sh, &host)?;
        let installed = dist::install_from_git(sh)?;
        suite("packages", "2", &installed, &[format!("DIST={}", dist::folder().display())])?;
    }
    if all || machine {
        let left_out = passed::MACHINE.run(sh, changed && !machine, filters.is_empty(), || {
            dist::build(sh, &[Architecture::Amd64])?;
            machine::run(sh, filters)
        })?;
        skipped.extend(left_out);
    }
    if all || arm64 {
        let left_out = passed::ARM64.run(sh, changed && !arm64, filters.is_empty(), || {
            skipped.extend(kernels::skipped_on(kernels::ARM64));
            dist::build(sh, &Architecture::ALL)?;
            kernels::run(sh, kernels::ARM64, &image::unpacked(sh, Architecture::Arm64)?, filters)
        })?;
        skipped.extend(left_out);
    }
    skipped.iter().for_each(|what| eprintln!("Skipped {what}"));
    Ok(())
}

/// The flags that choose the suites which need no privileges. They are found and not listed, so that
/// a new one cannot be forgotten.
fn plain_suites(sh: &Shell) -> Result<Vec<String>> {
    let entries =
        [sh.read_dir("breaker-agent/tests")?, sh.read_dir("breaker-core/tests")?].concat();
    let is_suite = |entry: &&PathBuf| {
        entry.extension().is_some_and(|ending| ending == "rs") || entry.join("main.rs").exists()
    };
    let names = entries.iter().filter(is_suite).filter_map(|entry| entry.file_stem());
    Ok(names.map(|name| format!("--test={}", name.display())).collect())
}

/// Installs those that Debian lacks, and returns the variables by which the tests find them.
fn package_managers(sh: &Shell) -> Result<Vec<String>> {
    let conda = setup::conda(sh, "package-managers", "bin/conda", &["conda", "uv"])?;
    let wanted = ["npm@11.19.1", "pnpm@10.34.10", "yarn@1.22.22", "@yarnpkg/cli-dist@4.19.0"];
    let modules = setup::node_modules(sh, &wanted)?;
    let (conda, modules) = (conda.display(), modules.display());
    Ok(vec![
        format!("TOOLS={conda}/bin:{modules}/.bin"),
        format!("NPM_11={modules}/npm/bin/npm-cli.js"),
        format!("CLASSIC_YARN={modules}/yarn/bin/yarn.js"),
        format!("MODERN_YARN={modules}/@yarnpkg/cli-dist/bin/yarn.js"),
    ])
}
