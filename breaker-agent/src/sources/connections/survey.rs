//! The cgroups under the guarded one, and the network namespaces that their processes live in.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use breaker_core::PodId;
use socket2::Socket;
use walkdir::{DirEntryExt, WalkDir};

use crate::{bpf::cgroup, net::inside};

/// A network namespace other than the agent's. It is not kept open, since that would keep it and its
/// devices from being removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Namespace {
    inode: u64,
    /// A process that lives in it.
    pid: u32,
}

impl Namespace {
    /// `None` once its process has ended.
    pub fn open(&self) -> Option<File> {
        let file = File::open(format!("/proc/{}/ns/net", self.pid)).ok()?;
        (file.metadata().ok()?.ino() == self.inode).then_some(file)
    }

    /// Makes a socket in a namespace, or with `None` in the agent's own.
    pub fn socket(
        namespace: Option<Self>,
        make: impl FnOnce() -> io::Result<Socket>,
    ) -> io::Result<Socket> {
        let file = namespace.map(|namespace| namespace.open().ok_or(io::ErrorKind::NotFound));
        inside(file.transpose()?.as_ref(), make)?
    }
}

#[derive(Default)]
pub struct Survey {
    /// By id: each cgroup's directory, and on a node the pod that it belongs to.
    pub cgroups: HashMap<u64, (PathBuf, Option<PodId>)>,
    /// The one that the agent itself runs in, if it is among them.
    pub agents_cgroup: Option<u64>,
    /// A process in each namespace other than the agent's, by the namespace's inode.
    namespaces: HashMap<u64, u32>,
}

impl Survey {
    /// Walks the cgroups under `root`, which holds pods if `per_pod`.
    pub fn of(root: &Path, per_pod: bool) -> Self {
        let pods: Vec<_> =
            if per_pod { cgroup::pods_under(root).into_values().collect() } else { Vec::new() };
        let (mut survey, own) = (Self::default(), namespace_of("thread-self"));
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
                // The first process is the oldest, and so the likeliest to stay.
                other
                    .into_iter()
                    .for_each(|inode| _ = survey.namespaces.entry(inode).or_insert(pid));
                if pid == std::process::id() {
                    survey.agents_cgroup = Some(entry.ino());
                }
            }
            survey.cgroups.insert(entry.ino(), (entry.into_path(), inside.map(|(pod, _)| pod)));
        }
        survey
    }

    /// The namespaces other than the agent's.
    pub fn namespaces(&self) -> impl Iterator<Item = Namespace> {
        self.namespaces.iter().map(|(&inode, &pid)| Namespace { inode, pid })
    }
}

fn namespace_of(process: &str) -> Option<u64> {
    fs::metadata(format!("/proc/{process}/ns/net")).ok().map(|found| found.ino())
}
