//! Finds the cgroup to guard.
//!
//! Paths differ by cgroup driver, runtime and nesting, and in a private cgroup namespace a process
//! reads its own as `/`. So the agent looks for the directory that lists its process, and walks up.

use std::{
    collections::{HashMap, HashSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use breaker_common::ROOT_CGROUP;
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use procfs_core::{
    FromRead,
    process::{MountInfos, Stat},
};
use walkdir::WalkDir;

use crate::config::CgroupChoice;

/// A pod inside kind, inside Docker, lies at depth 9.
const MAX_DEPTH: usize = 12;
const HOST_PATH: &str =
    "mount the host's /sys/fs/cgroup into the container (a read-only hostPath is enough)";

/// The cgroup v2 hierarchy, as this process sees it.
#[derive(Debug)]
pub struct Hierarchy {
    mounts: Vec<PathBuf>,
    /// What `/proc/self/cgroup` says, which is right unless a namespace or a bind mount shifts it.
    own_path: PathBuf,
    pid: u32,
    /// From the downward API, for runtimes that leave a container's processes out of cgroup v2.
    pod_uid: Option<String>,
}

impl Hierarchy {
    pub fn read() -> Result<Self> {
        Self::around(std::process::id())
    }

    /// With that process's cgroup for its own.
    pub fn around(pid: u32) -> Result<Self> {
        let table =
            MountInfos::from_file("/proc/self/mountinfo").context("cannot read the mount table")?;
        let mounts: Vec<_> = table
            .into_iter()
            .filter(|mount| mount.fs_type == "cgroup2" && is_cgroup(&mount.mount_point))
            .map(|mount| mount.mount_point)
            .collect();
        if mounts.is_empty() {
            bail!(
                "no cgroup v2 is mounted, and the hooks attach only there; run `mount -t cgroup2 none DIR`, or {HOST_PATH}"
            );
        }
        let process = if pid == std::process::id() { "self".into() } else { pid.to_string() };
        let file = format!("/proc/{process}/cgroup");
        let cgroups = fs::read_to_string(&file).with_context(|| format!("cannot read {file}"))?;
        let own_path =
            cgroups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default().into();
        Ok(Self { mounts, own_path, pid, pod_uid: std::env::var("POD_UID").ok() })
    }

    pub fn mounts(&self) -> &[PathBuf] {
        &self.mounts
    }

    /// This process's cgroup, once for each mount that shows it.
    pub fn own(&self) -> impl Iterator<Item = PathBuf> {
        let pid = self.pid.to_string();
        self.mounts.iter().filter_map(move |mount| {
            let lists_us = |directory: &PathBuf| {
                fs::read_to_string(directory.join("cgroup.procs"))
                    .is_ok_and(|pids| pids.lines().any(|line| line == pid))
            };
            std::iter::once(mount.join(&self.own_path))
                .chain(directories(mount, MAX_DEPTH))
                .find(lists_us)
        })
    }

    fn find(&self, wanted: impl Fn(&Path) -> bool) -> Option<PathBuf> {
        self.mounts
            .iter()
            .flat_map(|mount| directories(mount, MAX_DEPTH))
            .find(|directory| wanted(directory))
    }

    fn above_own(&self, wanted: impl Fn(&Path) -> bool) -> Option<PathBuf> {
        self.own()
            .find_map(|own| own.ancestors().find(|directory| wanted(directory)).map(Path::to_owned))
    }

    /// Never the container's own cgroup, which would guard the agent alone.
    fn pod(&self) -> Result<PathBuf> {
        self.above_own(|directory| pod_uid(directory).is_some())
            .or_else(|| self.find(|directory| self.pod_uid.is_some() && pod_uid(directory) == self.pod_uid))
            .with_context(|| format!("cannot find this pod's cgroup; {HOST_PATH}, and set POD_UID from metadata.uid. Outside Kubernetes, name a cgroup directory instead"))
    }

    fn pods(&self) -> Result<PathBuf> {
        self.above_own(is_pods_root)
            .or_else(|| self.find(is_pods_root))
            .with_context(|| format!("cannot find the node's kubepods cgroup; {HOST_PATH}"))
    }

    fn host(&self) -> Result<PathBuf> {
        let root = self.mounts.iter().find(|mount| id_of(mount).is_ok_and(|id| id == ROOT_CGROUP));
        root.cloned().with_context(|| {
            format!("only a part of the host's cgroups is visible here; {HOST_PATH}")
        })
    }
}

/// `None` for `off`.
pub fn resolve(choice: &CgroupChoice) -> Result<Option<PathBuf>> {
    Ok(Some(match choice {
        CgroupChoice::Off => return Ok(None),
        CgroupChoice::Pod => Hierarchy::read()?.pod()?,
        CgroupChoice::Pods => Hierarchy::read()?.pods()?,
        CgroupChoice::Host => Hierarchy::read()?.host()?,
        CgroupChoice::Directory(path) if path.is_dir() && is_cgroup(path) => path.clone(),
        CgroupChoice::Directory(path) => {
            let what =
                if path.exists() { "is not a cgroup v2 directory" } else { "does not exist" };
            let mount = Hierarchy::read()?.mounts.swap_remove(0);
            bail!("{} {what}; name a directory under {}", path.display(), mount.display())
        }
    }))
}

/// The number by which the hooks know a cgroup.
pub fn id_of(directory: &Path) -> std::io::Result<u64> {
    Ok(fs::metadata(directory)?.ino())
}

/// The directories right under which pods' cgroups appear: the root, and one for each QoS class.
pub fn pod_parents(root: &Path) -> impl Iterator<Item = PathBuf> {
    directories(root, 1).filter(|directory| pod_uid(directory).is_none())
}

/// The cgroup id of each pod under `root`, by the pod's UID.
pub fn pods_under(root: &Path) -> HashMap<String, u64> {
    directories(root, 2)
        .filter_map(|directory| Some((pod_uid(&directory)?, id_of(&directory).ok()?)))
        .collect()
}

/// The directories of these cgroups, as far as they are under `root`.
pub fn find_by_id(root: &Path, ids: &HashSet<u64>) -> HashMap<u64, PathBuf> {
    let all = directories(root, MAX_DEPTH).filter_map(|it| Some((id_of(&it).ok()?, it)));
    all.filter(|(id, _)| ids.contains(id)).take(ids.len()).collect()
}

/// A cgroup's name, as `/proc/PID/cgroup` shows it: its path below the mount.
pub fn name_of(directory: &Path, root: &Path) -> String {
    let mount = root.ancestors().take_while(|it| is_cgroup(it)).last().unwrap_or(root);
    format!("/{}", directory.strip_prefix(mount).unwrap_or(directory).display())
}

/// The network namespace of the oldest process under `directory`. In a pod that is the sandbox's,
/// where a later one may have made a namespace of its own.
pub fn namespace_of(directory: &Path) -> std::io::Result<fs::File> {
    let started = |pid: u32| Some(Stat::from_file(format!("/proc/{pid}/stat")).ok()?.starttime);
    let all = directories(directory, 2).flat_map(|it| processes(&it));
    let (_, oldest) = all.filter_map(|pid| Some((started(pid)?, pid))).min().ok_or_else(|| {
        std::io::Error::other("none of its processes is visible; give the agent hostPID")
    })?;
    fs::File::open(format!("/proc/{oldest}/ns/net"))
}

/// Those that the agent's PID namespace does not show are listed as 0, and left out.
pub fn processes(cgroup: &Path) -> Vec<u32> {
    let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    listed.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid != 0).collect()
}

fn is_cgroup(path: &Path) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC)
}

fn directories(root: &Path, depth: usize) -> impl Iterator<Item = PathBuf> + use<> {
    let walk = WalkDir::new(root).max_depth(depth).into_iter();
    walk.filter_entry(|entry| entry.file_type().is_dir())
        .flatten()
        .map(walkdir::DirEntry::into_path)
}

/// `pod<uid>` under the cgroupfs driver, and `kubepods-<qos>-pod<uid>.slice` under systemd.
fn pod_uid(directory: &Path) -> Option<String> {
    let name = directory.file_name()?.to_str()?;
    let name = name.strip_suffix(".slice").and_then(|unit| unit.rsplit('-').next()).unwrap_or(name);
    let uid = name.strip_prefix("pod")?.replace('_', "-");
    (uid.len() >= 32 && uid.chars().all(|c| c.is_ascii_hexdigit() || c == '-')).then_some(uid)
}

fn is_pods_root(directory: &Path) -> bool {
    let name = directory.file_name().unwrap_or_default().to_string_lossy();
    name == "kubepods" || name.ends_with("kubepods.slice")
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0a1b2c3d-1111-2222-3333-444455556666";

    /// The pods' root, the pod below it, and the container below that.
    fn layouts() -> Vec<[String; 3]> {
        let unit = UID.replace('-', "_");
        let layouts = [
            ["kubepods", &format!("pod{UID}"), "c0ffee"],
            ["kubepods", &format!("burstable/pod{UID}"), "c0ffee"],
            ["kubepods.slice", &format!("kubepods-pod{unit}.slice"), "cri-containerd-c0ffee.scope"],
            [
                "kubepods.slice",
                &format!("kubepods-besteffort.slice/kubepods-besteffort-pod{unit}.slice"),
                "crio-c0ffee.scope/container",
            ],
            [
                "system.slice/docker-abc.scope/kubelet.slice/kubelet-kubepods.slice",
                &format!(
                    "kubelet-kubepods-burstable.slice/kubelet-kubepods-burstable-pod{unit}.slice"
                ),
                "cri-containerd-c0ffee.scope",
            ],
        ];
        layouts.iter().map(|parts| parts.map(String::from)).collect()
    }

    fn make(directory: &Path, pids: &str) {
        fs::create_dir_all(directory).unwrap();
        fs::write(directory.join("cgroup.procs"), pids).unwrap();
    }

    fn hierarchy(mounts: &[&Path], own_path: &Path) -> Hierarchy {
        let mounts = mounts.iter().map(|&mount| mount.into()).collect();
        Hierarchy { mounts, own_path: own_path.into(), pid: 7, pod_uid: None }
    }

    #[test]
    fn the_pod_is_found_under_every_driver_in_and_out_of_a_cgroup_namespace() {
        for [root, pod, container] in layouts() {
            let (host, private) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
            let own = Path::new(&root).join(&pod).join(&container);
            let (root, pod) = (host.path().join(&root), host.path().join(&root).join(&pod));
            make(&host.path().join(&own), "0\n7\n");
            make(&root.join("pod99999999-1111-2222-3333-444455556666/other"), "0\n77\n");
            make(private.path(), "7\n");

            for seen in [
                hierarchy(&[host.path()], &own),
                hierarchy(&[private.path(), host.path()], Path::new("")),
            ] {
                assert_eq!(seen.pod().unwrap(), pod);
                assert_eq!(seen.pods().unwrap(), root);
            }
            assert_eq!(pods_under(&root)[UID], id_of(&pod).unwrap());
            assert!(pod_parents(&root).any(|parent| Some(parent.as_path()) == pod.parent()));
        }
    }

    #[test]
    fn the_uid_finds_a_pod_whose_processes_are_not_listed() {
        for [root, pod, _] in layouts() {
            let host = tempfile::tempdir().unwrap();
            let pod = host.path().join(root).join(pod);
            make(&pod, "");
            let seen =
                Hierarchy { pod_uid: Some(UID.into()), ..hierarchy(&[host.path()], Path::new("")) };
            assert_eq!(seen.pod().unwrap(), pod);
        }
    }

    #[test]
    fn a_container_that_sees_only_itself_does_not_settle_for_that() {
        let private = tempfile::tempdir().unwrap();
        make(private.path(), "7\n");
        let message = hierarchy(&[private.path()], Path::new("")).pod().unwrap_err().to_string();
        assert!(message.contains("hostPath"), "{message}");
    }
}
