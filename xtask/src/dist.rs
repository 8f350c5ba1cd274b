//! What a release holds: a tarball and a .deb with the same tree, the image, an SBOM and checksums.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{
    deb, image,
    portable::{self, Architecture},
    root, sbom, setup, target_dir,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/breaker-agent"),
    ("zsh", "share/zsh/vendor-completions/_breaker-agent"),
    ("fish", "share/fish/vendor_completions.d/breaker-agent.fish"),
];

pub fn folder() -> PathBuf {
    target_dir().join("dist")
}

pub fn build(sh: &Shell, architectures: &[Architecture]) -> Result<()> {
    setup::packages(sh, &["dpkg"])?;
    sh.remove_path(folder())?;
    let output = sh.create_dir(folder())?;
    for &architecture in architectures {
        package(sh, architecture, &output)?;
    }
    image::build(sh, architectures)?;
    sh.write_file(output.join(format!("breaker-agent-{VERSION}.cdx.json")), sbom::build(sh)?)?;
    let _here = sh.push_dir(output);
    let files = sh.read_dir(".")?;
    let names = files.iter().filter_map(|file| file.file_name());
    Ok(sh.write_file("SHA256SUMS", cmd!(sh, "sha256sum {names...}").read()? + "\n")?)
}

fn package(sh: &Shell, architecture: Architecture, output: &Path) -> Result<()> {
    let stage = sh.create_temp_dir()?;
    let stage = stage.path();
    fill(sh, &portable::agent(sh, architecture)?, &stage.join("usr"))?;
    cmd!(sh, "chmod -R u=rwX,go=rX {stage}").quiet().run()?;
    let name = format!("breaker-agent-{VERSION}-linux-{}", architecture.name());
    let tarball = output.join(format!("{name}.tar.gz"));
    cmd!(sh, "tar -C {stage} --owner=0 --group=0 --transform s,^usr,{name}, -czf {tarball} usr")
        .run()?;
    deb::build(sh, stage, architecture, output)
}

fn fill(sh: &Shell, binary: &Path, prefix: &Path) -> Result<()> {
    copy(sh, binary, &prefix.join("bin"))?;
    std::os::unix::fs::symlink("breaker-agent", prefix.join("bin/kubectl-breaker"))?;
    copy(sh, "deploy/systemd/breaker-agent.service".as_ref(), &prefix.join("lib/systemd/system"))?;
    let docs = prefix.join("share/doc/breaker-agent");
    for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE", "deploy/systemd/breaker.toml"] {
        copy(sh, file.as_ref(), &docs)?;
    }
    sh.copy_file("breaker-agent/dashboard/vendor/LICENSE", docs.join("LICENSE-preact"))?;
    cmd!(sh, "cp -r docs examples {docs}").quiet().run()?;
    let binary = portable::agent(sh, Architecture::HOST)?;
    let pages = sh.create_dir(prefix.join("share/man/man1"))?;
    cmd!(sh, "{binary} man {pages}").quiet().run()?;
    cmd!(sh, "gzip -9nr {pages}").quiet().run()?;
    std::os::unix::fs::symlink("breaker-agent.1.gz", pages.join("kubectl-breaker.1.gz"))?;
    for (shell, path) in COMPLETIONS {
        sh.write_file(prefix.join(path), cmd!(sh, "{binary} completions {shell}").read()? + "\n")?;
    }
    Ok(())
}

fn copy(sh: &Shell, file: &Path, folder: &Path) -> Result<()> {
    Ok(sh.copy_file(file, sh.create_dir(folder)?)?)
}

/// Installs what is committed, as a user would from the repository's URL, and returns the binary.
pub fn install_from_git(sh: &Shell) -> Result<PathBuf> {
    let (url, prefix) = (format!("file://{}", root().display()), target_dir().join("installed"));
    // From outside the checkout, so that its `.cargo` plays no part. A debug build proves as much
    // about the sources, in a quarter of the time.
    let _elsewhere = sh.push_dir(std::env::temp_dir());
    let build = target_dir().join("install-build");
    cmd!(sh, "cargo install --git {url} --locked --debug --force --root {prefix} --target-dir {build} breaker-agent").run()?;
    Ok(prefix.join("bin/breaker-agent"))
}
