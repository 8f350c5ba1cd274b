//! The tarball and the .deb. Both hold the same tree.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{build_release, root, setup, target_dir};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/breaker-agent"),
    ("zsh", "share/zsh/vendor-completions/_breaker-agent"),
    ("fish", "share/fish/vendor_completions.d/breaker-agent.fish"),
];

pub fn folder() -> PathBuf {
    target_dir().join("dist")
}

/// As Debian and OCI name it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub fn build(sh: &Shell) -> Result<()> {
    let binary = build_release(sh)?;
    setup::packages(sh, &["dpkg"])?;
    let stage = sh.create_temp_dir()?;
    let (stage, output) = (stage.path(), sh.create_dir(folder())?);
    let prefix = stage.join("usr");
    fill(sh, &binary, &prefix)?;

    let name = format!("breaker-agent-{VERSION}-linux-{}", architecture());
    let tarball = output.join(format!("{name}.tar.gz"));
    cmd!(sh, "tar -C {stage} --owner=0 --group=0 --transform s,^usr,{name}, -czf {tarball} usr")
        .run()?;

    let libc = cmd!(sh, "getconf GNU_LIBC_VERSION").read()?.replace("glibc ", "");
    let control = sh.read_file("deploy/debian/control")?;
    let control = control
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", architecture())
        .replace("@LIBC@", &libc);
    sh.write_file(stage.join("DEBIAN/control"), control)?;
    sh.write_file(stage.join("DEBIAN/conffiles"), "/etc/breaker/breaker.toml\n")?;
    copy(sh, "deploy/systemd/breaker.toml".as_ref(), &stage.join("etc/breaker"))?;
    cmd!(sh, "chmod -R u=rwX,go=rX {stage}").quiet().run()?;
    Ok(cmd!(sh, "dpkg-deb --root-owner-group --build {stage} {output}").run()?)
}

fn fill(sh: &Shell, binary: &Path, prefix: &Path) -> Result<()> {
    copy(sh, binary, &prefix.join("bin"))?;
    copy(sh, "deploy/systemd/breaker-agent.service".as_ref(), &prefix.join("lib/systemd/system"))?;
    let docs = prefix.join("share/doc/breaker-agent");
    for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE", "deploy/systemd/breaker.toml"] {
        copy(sh, file.as_ref(), &docs)?;
    }
    cmd!(sh, "cp -r docs examples {docs}").quiet().run()?;
    let pages = sh.create_dir(prefix.join("share/man/man1"))?;
    cmd!(sh, "{binary} man {pages}").quiet().run()?;
    cmd!(sh, "gzip -9nr {pages}").quiet().run()?;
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
