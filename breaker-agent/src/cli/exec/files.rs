//! The files of `--report`, which are kept up to date while the job runs.
//!
//! A runner ends a job that is over its time with SIGKILL, so each file has to be a whole report at
//! every moment. It is written only when there is news, since a job that archives its own folder
//! would fail if that kept changing.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, fchown},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    libc::{ENXIO, O_NONBLOCK},
    unistd::{AccessFlags, access},
};

use super::{summary, user::Invoker};
use crate::{api::JobReport, config::Environment};

/// How long a FIFO's reader has to turn up.
const READER_PATIENCE: Duration = Duration::from_secs(5);
/// The kernel follows no more links than this either.
const MAX_LINKS: usize = 40;

pub struct ReportFiles<'a> {
    files: Vec<ReportFile<'a>>,
    invoker: &'a Invoker,
}

struct ReportFile<'a> {
    path: &'a Path,
    is_markdown: bool,
    /// What is written there cannot be taken back, or is not ours alone. It gets the final report only.
    is_stream: bool,
}

impl<'a> ReportFiles<'a> {
    /// They are written with the rights of `invoker`.
    pub fn new(paths: &'a [PathBuf], environment: &Environment, invoker: &'a Invoker) -> Self {
        let describe = |path: &'a PathBuf| {
            let is_summary = environment.get("GITHUB_STEP_SUMMARY").map(Path::new) == Some(path);
            ReportFile {
                path,
                is_markdown: is_summary
                    || path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("md")),
                is_stream: is_summary
                    || is_descriptor(path)
                    || fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir()),
            }
        };
        Self { files: paths.iter().map(describe).collect(), invoker }
    }

    /// Tries every file, and returns the first failure.
    pub fn write(&self, report: &JobReport) -> Result<()> {
        let write = |file: &ReportFile| {
            let text = match file.is_markdown {
                true => summary::markdown(report),
                false => serde_json::to_string_pretty(report)? + "\n",
            };
            let written = match (file.is_stream, report.exit_code) {
                (false, _) => replace(file.path, &text),
                (true, Some(_)) => append(file.path, &text),
                (true, None) if is_descriptor(file.path) && file.path.exists() => Ok(()),
                // To open and close a FIFO would tell its reader that nothing more comes.
                (true, None) => access(file.path, AccessFlags::W_OK).map_err(io::Error::from),
            };
            written.with_context(|| format!("cannot write the report {}", file.path.display()))
        };
        self.invoker.act(|| self.files.iter().map(write).fold(Ok(()), Result::and))
    }
}

/// Whether it names an open file of this process, as `/dev/stdout` does. The job shares that file.
fn is_descriptor(path: &Path) -> bool {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let mut chain = std::iter::successors(Some(path.to_owned()), follow).take(MAX_LINKS);
    chain.any(|link| {
        let folder = link.parent().and_then(|folder| folder.canonicalize().ok());
        folder.is_some_and(|folder| folder.starts_with("/proc") && folder.ends_with("fd"))
    })
}

fn append(path: &Path, text: &str) -> io::Result<()> {
    // Opened anew, a redirected stream would have an offset of its own, and a socket cannot be opened.
    match path.to_str() {
        Some("/dev/stdout" | "/dev/fd/1") => return io::stdout().write_all(text.as_bytes()),
        Some("/dev/stderr" | "/dev/fd/2") => return io::stderr().write_all(text.as_bytes()),
        _ => {}
    }
    let start = Instant::now();
    // Signals are blocked here, so a blocking open of a FIFO that nobody reads could not be ended.
    let mut file = loop {
        match File::options().append(true).custom_flags(O_NONBLOCK).open(path) {
            Err(error)
                if error.raw_os_error() == Some(ENXIO) && start.elapsed() < READER_PATIENCE =>
            {
                std::thread::sleep(Duration::from_millis(20))
            }
            opened => break opened?,
        }
    };
    fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    file.write_all(text.as_bytes())
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    // Opening it checks the user's rights, follows links, and gives a new file its usual mode.
    let mut options = File::options();
    let mut file = options.write(true).create(true).custom_flags(O_NONBLOCK).open(path)?;
    if rename_over(&file, path, text).is_err() {
        // Its folder is not ours, or it is another user's, a mount point or one of several links.
        file.write_all(text.as_bytes())?;
        file.set_len(text.len() as u64)?;
    }
    Ok(())
}

/// Puts a new file with the same owner and mode in the place of `old`, in one step.
fn rename_over(old: &File, path: &Path, text: &str) -> io::Result<()> {
    let (old, path) = (old.metadata()?, path.canonicalize()?);
    let folder = path.parent().filter(|_| old.is_file() && old.nlink() == 1);
    let folder = folder.ok_or(io::ErrorKind::Unsupported)?;
    let mut new = tempfile::Builder::new().prefix(".breaker-report-").tempfile_in(folder)?;
    fchown(new.as_file(), Some(old.uid()), Some(old.gid()))?;
    new.as_file().set_permissions(old.permissions())?;
    new.write_all(text.as_bytes())?;
    Ok(new.persist(&path).map(drop)?)
}
