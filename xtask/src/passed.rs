//! Lets CI leave out a slow suite while its inputs stay as they were when it last passed. Their
//! digest is checked in, so this needs no history and no cache.
//!
//! Every file is an input unless it is listed here as having no effect. A list of the inputs was
//! rejected, since a file that it forgets is never tested, and nothing says so.

use anyhow::Result;
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

pub struct Slow {
    name: &'static str,
    /// It reads these, although they lie among the paths that have no effect on the other suites.
    also: &'static [&'static str],
}

/// The beginnings of the paths that go into no binary, and that most suites do not read.
const NO_EFFECT: &[&str] = &[
    ".ci/",
    ".github/",
    "ARCHITECTURE.md",
    "CHANGELOG.md",
    "README.md",
    "action.yml",
    "breaker-agent/tests/",
    "breaker-core/tests/",
    "deny.toml",
    "deploy/",
    "docs/",
    "examples/",
    "fuzz/",
    "tests/browser/",
    "tests/clients/",
    "tests/kernel/",
    "tests/kubernetes/",
    "tests/machine/",
    "tests/monitoring/",
    "tests/packages/",
];
pub const KERNELS: Slow = Slow { name: "kernels", also: &["tests/kernel/"] };
/// It builds the packages too.
pub const ARM64: Slow =
    Slow { name: "arm64", also: &["deploy/debian/", "deploy/systemd/", "tests/kernel/"] };
/// It runs commands as two pages of the manual show them.
pub const MACHINE: Slow = Slow {
    name: "machine",
    also: &[
        "deploy/compose/",
        "deploy/debian/",
        "deploy/systemd/",
        "docs/ci.md",
        "docs/installing.md",
        "tests/machine/",
    ],
};

impl Slow {
    /// Runs `suite`, unless it is `optional` and has passed on these inputs. Then it returns a line
    /// that says so. A `whole` run is recorded.
    pub fn run(
        &self,
        sh: &Shell,
        optional: bool,
        whole: bool,
        suite: impl FnOnce() -> Result<()>,
    ) -> Result<Option<String>> {
        let (name, digest) = (self.name, self.digest(sh)?);
        let record = format!(".ci/passed/{name}");
        if optional && sh.read_file(&record).is_ok_and(|passed| passed == digest) {
            return Ok(Some(format!(
                "--{name}, which passed on the same inputs, as {record} shows"
            )));
        }
        suite()?;
        if whole {
            sh.write_file(record, digest)?;
        }
        Ok(None)
    }

    fn depends_on(&self, file: &str) -> bool {
        let is_among = |paths: &[&str]| paths.iter().any(|path| file.starts_with(path));
        is_among(self.also) || !is_among(NO_EFFECT)
    }

    /// Of the compiler's version and the files, committed or not.
    fn digest(&self, sh: &Shell) -> Result<String> {
        let listing = cmd!(sh, "git ls-files -z --cached --others --exclude-standard").read()?;
        let files = listing.split_terminator('\0');
        let mut files =
            Vec::from_iter(files.filter(|file| self.depends_on(file) && sh.path_exists(file)));
        files.sort_unstable();
        let mut digest = Sha256::new_with_prefix(cmd!(sh, "rustc --version").read()?);
        for file in files {
            digest.update(file);
            digest.update(Sha256::digest(sh.read_binary_file(file)?));
        }
        Ok(format!("{:x}\n", digest.finalize()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suite_depends_on_all_source_and_on_its_own_tests() {
        for (file, suites) in [
            ("breaker-core/src/plan/rules.rs", [true; 3]),
            ("breaker-agent/dashboard/index.html", [true; 3]),
            ("tests/src/lab.rs", [true; 3]),
            ("a-new-crate/src/lib.rs", [true; 3]),
            ("tests/kernel/hooks.rs", [true, true, false]),
            ("docs/installing.md", [false, false, true]),
            ("docs/proxy.md", [false; 3]),
            (".ci/passed/kernels", [false; 3]),
        ] {
            assert_eq!([KERNELS, ARM64, MACHINE].map(|suite| suite.depends_on(file)), suites);
        }
    }

    #[test]
    fn a_suite_is_left_out_only_after_a_whole_run_has_passed_on_the_same_files() {
        let sh = Shell::new().unwrap();
        let folder = sh.create_temp_dir().unwrap();
        sh.change_dir(folder.path());
        cmd!(sh, "git init --quiet").quiet().run().unwrap();
        let is_left_out = |whole| KERNELS.run(&sh, true, whole, || Ok(())).unwrap().is_some();
        assert!(KERNELS.run(&sh, true, true, || anyhow::bail!("a test failed")).is_err());
        assert_eq!([false, true, true].map(is_left_out), [false, false, true]);
        sh.write_file("docs/proxy.md", "").unwrap();
        assert!(is_left_out(true));
        sh.write_file("breaker-core/src/lib.rs", "").unwrap();
        assert!(!is_left_out(true));
    }
}
