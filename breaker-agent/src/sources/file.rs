//! Notices that the config file has changed.
//!
//! It polls `stat`, which follows Kubernetes' swapped symlinks, bind mounts and network file
//! systems alike, where inotify needs a special case for each.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

/// An editor may write a file in pieces, and the first of them can be a valid config.
const SETTLING: Duration = Duration::from_millis(250);

/// Device, inode, size and change time. `None` while the file is missing.
type Version = Option<(u64, u64, u64, i64, i64)>;

pub struct FileWatch {
    path: PathBuf,
    read: Version,
    /// The latest version, and since when it has been seen.
    seen: (Version, Instant),
}

fn version(path: &Path) -> Version {
    std::fs::metadata(path)
        .ok()
        .map(|file| (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

impl FileWatch {
    pub fn new(path: &Path) -> Self {
        let read = version(path);
        Self { path: path.into(), read, seen: (read, Instant::now()) }
    }

    /// Call it just before reading the file.
    pub fn mark_read(&mut self) {
        self.read = version(&self.path);
    }

    pub fn is_as_read(&self) -> bool {
        self.seen.0 == self.read
    }

    /// Whether the file differs from what was read, and has stopped changing.
    pub fn has_settled_anew(&mut self) -> bool {
        let current = version(&self.path);
        if current != self.seen.0 {
            self.seen = (current, Instant::now());
        }
        current != self.read && self.seen.1.elapsed() >= SETTLING
    }
}
