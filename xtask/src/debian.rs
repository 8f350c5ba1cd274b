//! Debian's packages for another machine: unpacked into a folder, or installed on a disk.

use std::path::PathBuf;

use anyhow::Result;
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

use crate::{portable::Architecture, setup};

pub const BULLSEYE: &[&str] = &["deb http://deb.debian.org/debian bullseye main"];
pub const BOOKWORM: &[&str] = &[
    "deb http://deb.debian.org/debian bookworm main",
    "deb http://deb.debian.org/debian-security bookworm-security main",
];

/// The files of `packages` and of what they depend on. None of their scripts has run.
pub fn unpacked(
    sh: &Shell,
    sources: &[&str],
    architecture: Architecture,
    packages: &[&str],
) -> Result<PathBuf> {
    let (architecture, packages) = (architecture.name(), packages.join(","));
    let folder = place(sh, &[&sources.concat(), architecture, &packages])?;
    if !folder.exists() {
        let archive = folder.with_added_extension("tar");
        cmd!(sh, "mmdebstrap --quiet --mode=chrootless --skip=check/chrootless --variant=extract --architectures={architecture} --include={packages} '' {archive} {sources...}").run()?;
        let partial = sh.create_dir(folder.with_added_extension("partial"))?;
        cmd!(sh, "tar -C {partial} --exclude=./dev/* --exclude=./usr/share/[dlm]* -xf {archive}")
            .quiet()
            .run()?;
        sh.remove_path(archive)?;
        std::fs::rename(partial, &folder)?;
    }
    Ok(folder)
}

/// A folder with an ext4 `disk` that holds Debian 12 with `packages`, and with its `kernel` and `initrd`.
pub fn installed(sh: &Shell, packages: &[&str], setup_script: &str) -> Result<PathBuf> {
    let packages = packages.join(",");
    let folder = place(sh, &[&packages, setup_script])?;
    if !folder.exists() {
        setup::packages(sh, &["e2fsprogs"])?;
        let partial = sh.create_dir(folder.with_added_extension("partial"))?;
        let hooks = [
            format!("chroot \"$1\" sh -ec '{setup_script}'"),
            format!("install -m 644 \"$1\"/boot/vmlinuz-* {}/kernel", partial.display()),
            format!("install -m 644 \"$1\"/boot/initrd.img-* {}/initrd", partial.display()),
        ];
        let (tree, disk) = (partial.join("tree"), partial.join("disk"));
        setup::root_command(sh).args(["rm", "-rf", "--one-file-system"]).arg(&tree).run()?;
        // The mounts that the installation makes end with its namespace, however it ends.
        setup::root_command(sh)
            .args(["unshare", "--mount", "mmdebstrap", "--quiet", "--variant=apt"])
            .args(["--dpkgopt=force-unsafe-io".into(), format!("--include={packages}")])
            .args(hooks.map(|hook| format!("--customize-hook={hook}")))
            .arg("bookworm")
            .arg(&tree)
            .args(BOOKWORM)
            .run()?;
        sh.write_file(&disk, "")?;
        let format = ["mke2fs", "-q", "-t", "ext4", "-d"];
        setup::root_command(sh).args(format).args([&tree, &disk]).arg("3G").run()?;
        setup::root_command(sh).args(["rm", "-rf", "--one-file-system"]).arg(tree).run()?;
        std::fs::rename(partial, &folder)?;
    }
    Ok(folder)
}

fn place(sh: &Shell, inputs: &[&str]) -> Result<PathBuf> {
    setup::packages(sh, &["debian-archive-keyring", "mmdebstrap"])?;
    let digest = format!("{:x}", Sha256::digest(inputs.join("\n")));
    Ok(sh.create_dir(setup::cache()?)?.join(format!("debian-{}", &digest[..12])))
}
