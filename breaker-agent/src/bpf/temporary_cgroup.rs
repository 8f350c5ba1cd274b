//! A cgroup of the agent's own making, removed when it is dropped.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use super::limits;

const PREFIX: &str = "breaker-agent-";

#[derive(Debug)]
pub struct TemporaryCgroup {
    path: PathBuf,
    /// Where the processes go that are left in it at the end.
    pub home: PathBuf,
    /// Locked for as long as the cgroup is in use.
    _claim: File,
}

impl TemporaryCgroup {
    pub fn under(parent: &Path) -> io::Result<Self> {
        sweep(parent);
        loop {
            let path = parent.join(format!("{PREFIX}{:012x}", fastrand::u64(..1 << 48)));
            fs::create_dir(&path)?;
            // Another agent's sweep may get there between the making and the locking.
            match File::open(&path) {
                Ok(claim) if claim.try_lock().is_ok() && path.exists() => {
                    return Ok(Self { path, home: parent.into(), _claim: claim });
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A process joins by writing `0` here.
    pub fn procs_file(&self) -> io::Result<File> {
        File::options().write(true).open(self.path.join("cgroup.procs"))
    }
}

impl Drop for TemporaryCgroup {
    /// Daemons that the job started live on, in the cgroup that they would have had without us.
    fn drop(&mut self) {
        let parent = self.path.parent().unwrap_or(&self.home);
        let is_in_use = || siblings(parent).any(|other| claim(&other).is_none());
        let removed = limits::dissolve(&self.path, &self.home);
        if let Err(error) = removed.and_then(|()| limits::restore(parent, is_in_use)) {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

/// Removes the empty cgroups that killed agents left behind.
fn sweep(parent: &Path) {
    for cgroup in siblings(parent) {
        if let Some(_claim) = claim(&cgroup) {
            _ = fs::remove_dir(cgroup);
        }
    }
}

/// `None` if a living agent has the cgroup.
fn claim(cgroup: &Path) -> Option<File> {
    File::open(cgroup).ok().filter(|file| file.try_lock().is_ok())
}

/// The cgroups that any agent has made under `parent`.
fn siblings(parent: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| {
        let suffix = path.file_name().and_then(|name| name.to_str()?.strip_prefix(PREFIX));
        suffix.is_some_and(|id| id.len() == 12 && id.chars().all(|c| c.is_ascii_hexdigit()))
    })
}
