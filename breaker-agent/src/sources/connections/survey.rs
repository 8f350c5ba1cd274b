//! The cgroups under the guarded one, and the network namespaces that their processes live in.

use std::{
    collections::HashMap,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use breaker_core::PodId;
use walkdir::{DirEntryExt, WalkDir};

use crate::bpf::cgroup;

#[derive(Default)]
pub struct Survey {
    /// By id: each cgroup's directory, and on a node the pod that it belongs to.
    pub cgroups: HashMap<u64, (PathBuf, Option<PodId>)>,
    /// A process in each namespace other than the agent's, by the namespace's inode.
    namespaces: HashMap<u64, u32>,
}

impl Survey {
    pub fn of(root: &Path, per_pod: bool) -> Self {
        let pods: Vec<_> =
            if per_pod { cgroup::pods_under(root).into_values().collect() } else { Vec::new() };
        let (mut survey, own) = (Self::default(), namespace_of("self"));
        // The pod that the walk is inside, and its depth.
        let mut inside: Option<(PodId, usize)> = None;
        let directories = WalkDir::new(root).into_iter().filter_entry(|it| it.file_type().is_dir());
        for entry in directories.flatten() {
            inside.take_if(|&mut (_, depth)| entry.depth() <= depth);
            if pods.contains(&entry.ino()) {
                inside = Some((PodId(entry.ino()), entry.depth()));
            }
            for pid in cgroup::processes(entry.path()) {
                let other = namespace_of(&pid.to_string()).filter(|&it| Some(it) != own);
                survey.namespaces.extend(other.map(|inode| (inode, pid)));
            }
            survey.cgroups.insert(entry.ino(), (entry.into_path(), inside.map(|(pod, _)| pod)));
        }
        survey
    }

    /// They are not kept open, since that would keep each one and its devices from being removed.
    pub fn open_namespaces(&self) -> impl Iterator<Item = File> {
        self.namespaces.iter().filter_map(|(&inode, pid)| {
            let file = File::open(format!("/proc/{pid}/ns/net")).ok()?;
            (file.metadata().ok()?.ino() == inode).then_some(file)
        })
    }
}

fn namespace_of(process: &str) -> Option<u64> {
    fs::metadata(format!("/proc/{process}/ns/net")).ok().map(|found| found.ino())
}
