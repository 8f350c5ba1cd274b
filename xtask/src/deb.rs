//! Makes the .deb from the tarball's tree, by adding what Debian's policy asks of a package. The
//! packages' suite checks the result with lintian.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::portable::{self, Architecture};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CONFIG: &str = "etc/breaker/breaker.toml";

/// `stage` holds the tree as `usr`, and is changed. The package goes into the folder `output`.
pub fn build(sh: &Shell, stage: &Path, architecture: Architecture, output: &Path) -> Result<()> {
    let control = sh.read_file("deploy/debian/control")?;
    add_docs(sh, &stage.join("usr/share/doc/breaker-agent"), &control)?;
    sh.write_file(stage.join(CONFIG), sh.read_file("deploy/systemd/breaker.toml")?)?;
    let folder = sh.create_dir(stage.join("DEBIAN"))?;
    cmd!(sh, "install deploy/debian/postinst deploy/debian/prerm deploy/debian/postrm {folder}")
        .quiet()
        .run()?;

    let _here = sh.push_dir(stage);
    let usage = cmd!(sh, "du --summarize --apparent-size -k .").read()?;
    let control = control
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", architecture.name())
        .replace("@LIBC@", portable::GLIBC)
        .replace("@SIZE@", usage.trim_end_matches(['\t', '.']));
    sh.write_file(folder.join("control"), control)?;
    sh.write_file(folder.join("conffiles"), format!("/{CONFIG}\n"))?;
    let sums = cmd!(sh, "find usr -type f -exec md5sum").args(["{}", "+"]).read()?;
    sh.write_file(folder.join("md5sums"), sums + "\n")?;
    cmd!(sh, "chmod -R u=rwX,go=rX .").quiet().run()?;
    // Ubuntu's default is zstd, which Debian 11 cannot unpack.
    Ok(cmd!(sh, "dpkg-deb -Zxz --root-owner-group --build {stage} {output}").run()?)
}

/// One `copyright` file takes the place of the licences.
fn add_docs(sh: &Shell, docs: &Path, control: &str) -> Result<()> {
    cmd!(sh, "find {docs} -name LICENSE* -delete").quiet().run()?;
    sh.copy_file("deploy/debian/copyright", docs)?;
    let maintainer = control.lines().find_map(|line| line.strip_prefix("Maintainer: "));
    let maintainer = maintainer.context("deploy/debian/control names no maintainer")?;
    let date = cmd!(sh, "date --rfc-email").read()?;
    let entry = format!(
        "breaker-agent ({VERSION}) stable; urgency=medium\n\n  * Release {VERSION}.\n\n -- {maintainer}  {date}\n"
    );
    sh.write_file(docs.join("changelog"), entry)?;
    Ok(cmd!(sh, "gzip -9n {docs}/changelog").quiet().run()?)
}
