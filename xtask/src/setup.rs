//! Installs outside programs: Debian's packages for the system, and the rest into a cache.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use nix::unistd::Uid;
use xshell::{Cmd, PushEnv, Shell, cmd};

/// What every test on the real kernel needs.
pub const LAB: &[&str] = &["curl", "iproute2", "nftables", "sudo", "util-linux"];
pub const CLIENTS: &[&str] = &["git", "nginx-light", "npm", "python3-pip"];
/// The servers behind the proxy, and the programs that put it under load.
pub const LOAD: &[&str] = &["nghttp2-client", "nghttp2-server", "nginx-light", "wrk"];

/// Debian's package, and a program that shows that it or an equal is installed.
const PROGRAMS: &[(&str, &str)] = &[
    ("iproute2", "ip"),
    ("nftables", "nft"),
    ("util-linux", "setpriv"),
    ("nginx-light", "nginx"),
    ("python3-pip", "pip3"),
    ("default-jdk-headless", "javac"),
    ("nghttp2-client", "h2load"),
    ("chromium-driver", "chromedriver"),
    ("prometheus", "promtool"),
    ("qemu-system-x86", "qemu-system-x86_64"),
    ("qemu-system-arm", "qemu-system-aarch64"),
    ("binutils", "objdump"),
    ("e2fsprogs", "mke2fs"),
    ("xz-utils", "xz"),
    ("kmod", "depmod"),
    ("golang-go", "go"),
    ("maven", "mvn"),
];

/// The words to put before a command, and before its `NAME=value`s, to run it as root.
pub fn as_root() -> Vec<String> {
    let sudo = if Uid::effective().is_root() { &[][..] } else { &["sudo", "--preserve-env"] };
    sudo.iter()
        .chain(&["env"])
        .map(ToString::to_string)
        .chain([format!("PATH={}", search_path())])
        .collect()
}

/// A user's path often lacks the administrator's programs.
fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

pub fn has_program(name: &str) -> bool {
    env::split_paths(&search_path()).any(|folder| folder.join(name).exists())
}

pub fn push_path<'a>(sh: &'a Shell, folder: &Path) -> PushEnv<'a> {
    sh.push_env("PATH", format!("{}:{}", folder.display(), sh.var("PATH").unwrap_or_default()))
}

/// It outlives `cargo clean` and fresh clones, since some of what it holds takes minutes to build.
pub fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("set HOME or XDG_CACHE_HOME")?.join("breaker-agent"))
}

pub fn packages(sh: &Shell, wanted: &[&str]) -> Result<()> {
    let is_present = |package: &str| {
        has_program(
            PROGRAMS
                .iter()
                .find(|(name, _)| *name == package)
                .map_or(package, |(_, program)| program),
        ) || cmd!(sh, "dpkg-query --show")
            .args(["--showformat=${Status}", package])
            .ignore_stderr()
            .read()
            .is_ok_and(|status| status == "install ok installed")
    };
    let missing: Vec<_> = wanted.iter().copied().filter(|package| !is_present(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    if !has_program("apt-get") {
        bail!(
            "this needs what Debian calls {}; install this system's equivalents",
            missing.join(", ")
        );
    }
    update_package_lists(sh)?;
    apt(sh, &[&["install", "--yes", "--no-install-recommends"], &missing[..]].concat())
}

/// A third party's broken source must not stop us. If Debian's own failed, the next step says so.
fn update_package_lists(sh: &Shell) -> Result<()> {
    apt(sh, &["update"]).or_else(|error| {
        eprintln!("warning: {error}");
        Ok(())
    })
}

fn apt(sh: &Shell, arguments: &[&str]) -> Result<()> {
    let apt = ["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-oDPkg::Lock::Timeout=300"];
    Ok(root_command(sh).args(apt).args(arguments).run()?)
}

/// Returns the folder that holds its program.
pub fn cargo_tool(sh: &Shell, name: &str, version: &str) -> Result<PathBuf> {
    let root = cache()?.join(format!("{name}-{version}"));
    if !root.join("bin").join(name).exists() {
        cmd!(sh, "cargo install {name} --version {version} --locked --root {root}")
            .env_remove("CARGO_TARGET_DIR")
            .run()?;
    }
    Ok(root.join("bin"))
}

/// An environment of conda-forge's packages. `proof` is a file in it that shows it to be complete.
pub fn conda(sh: &Shell, name: &str, proof: &str, arguments: &[&str]) -> Result<PathBuf> {
    let prefix = cache()?.join(name);
    if !prefix.join(proof).exists() {
        cmd!(
            sh,
            "micromamba create --yes --quiet --prefix {prefix} --channel conda-forge {arguments...}"
        )
        .run()
        .with_context(|| {
            format!("cannot install {name} from conda-forge, which needs micromamba on the PATH")
        })?;
    }
    Ok(prefix)
}

/// Programs from PyPI, in an environment of their own. Returns the folder that holds them.
pub fn python_tools(sh: &Shell, wanted: &[&str]) -> Result<PathBuf> {
    let prefix = cache()?.join(wanted.join("-").replace("==", "-"));
    let (folder, proof) = (prefix.join("bin"), prefix.join("complete"));
    if !proof.exists() {
        packages(sh, &["python3-venv"])?;
        cmd!(sh, "python3 -m venv {prefix}").run()?;
        cmd!(sh, "{folder}/pip install --quiet --disable-pip-version-check {wanted...}").run()?;
        sh.write_file(proof, "")?;
    }
    Ok(folder)
}

/// Packages from npm, in a folder of their own. Returns its `node_modules`.
pub fn node_modules(sh: &Shell, wanted: &[&str]) -> Result<PathBuf> {
    let prefix = cache()?.join(wanted.join("-").replace('/', "-"));
    packages(sh, &["npm"])?;
    if !prefix.join("package-lock.json").exists() {
        cmd!(sh, "npm install --silent --no-audit --no-fund --prefix {prefix} {wanted...}")
            .run()?;
    }
    Ok(prefix.join("node_modules"))
}

/// A command that runs as root. Its arguments may begin with `NAME=value`s.
pub fn root_command(sh: &Shell) -> Cmd<'_> {
    let words = as_root();
    sh.cmd(&words[0]).args(&words[1..]).quiet()
}
