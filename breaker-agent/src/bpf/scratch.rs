//! A cgroup of the agent's own making, removed when it is dropped.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use walkdir::WalkDir;

const PREFIX: &str = "breaker-agent-";
/// A process that is still dying keeps its cgroup busy for a moment.
const REMOVAL_TRIES: u32 = 50;

#[derive(Debug)]
pub struct Scratch {
    path: PathBuf,
    /// Where the processes go that are left in it at the end.
    pub home: PathBuf,
    /// Locked for as long as the cgroup is in use.
    _claim: File,
}

impl Scratch {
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

    /// Daemons that the job started live on, in the cgroup that they would have had without us.
    fn evacuate_and_remove(&self) -> io::Result<()> {
        let outside = self.home.join("cgroup.procs");
        let tree = WalkDir::new(&self.path).contents_first(true).into_iter().flatten();
        for cgroup in tree.filter(|entry| entry.file_type().is_dir()) {
            for pid in fs::read_to_string(cgroup.path().join("cgroup.procs"))?.lines() {
                // It may have ended meanwhile. If it has not, the removal says so.
                _ = fs::write(&outside, pid);
            }
            fs::remove_dir(cgroup.path())?;
        }
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        for tries_left in (0..REMOVAL_TRIES).rev() {
            match self.evacuate_and_remove() {
                Ok(()) => return,
                Err(error) if tries_left == 0 => {
                    tracing::warn!("cannot remove {}: {error}", self.path.display())
                }
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }
}

/// Removes the empty cgroups that killed agents left behind.
fn sweep(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let suffix = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
        if suffix.is_some_and(|suffix| {
            suffix.len() == 12 && suffix.chars().all(|c| c.is_ascii_hexdigit())
        }) && let Ok(claim) = File::open(entry.path())
            && claim.try_lock().is_ok()
        {
            _ = fs::remove_dir(entry.path());
        }
    }
}
