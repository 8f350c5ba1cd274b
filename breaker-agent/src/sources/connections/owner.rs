//! The process that holds a socket: whether it waits to read from it, and a copy of its descriptor.
//!
//! To TCP, a download whose server has vanished looks just like an idle connection. Only its owner
//! shows the difference. All of this takes the rights of a debugger, and without them finds nobody.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use breaker_core::{Owner, Waiting};
use nix::libc::{self, c_long};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use socket2::Socket;

use crate::bpf::cgroup;

const READS: [c_long; 5] =
    [libc::SYS_read, libc::SYS_readv, libc::SYS_recvfrom, libc::SYS_recvmsg, libc::SYS_splice];
#[cfg(target_arch = "x86_64")]
const POLLS_AND_SELECTS: (&[c_long], &[c_long]) =
    (&[libc::SYS_ppoll, libc::SYS_poll], &[libc::SYS_pselect6, libc::SYS_select]);
#[cfg(not(target_arch = "x86_64"))]
const POLLS_AND_SELECTS: (&[c_long], &[c_long]) = (&[libc::SYS_ppoll], &[libc::SYS_pselect6]);
/// Of one `poll` or `select`, only so many descriptors are looked at.
const MAX_POLLED: u64 = 4_096;

/// A process with more sockets than this is listed again only when one cannot be found.
const FEW: usize = 256;

/// A process that holds a socket, and under which number.
pub struct Holder {
    pub owner: Owner,
    descriptor: u64,
}

impl Holder {
    /// A copy of its descriptor. Drop it at once, since it keeps the socket from closing.
    pub fn copy(&self, inode: u32) -> Option<Socket> {
        let process =
            pidfd_open(Pid::from_raw(self.owner.pid as i32)?, PidfdFlags::empty()).ok()?;
        let copy = pidfd_getfd(process, self.descriptor as i32, PidfdGetfdFlags::empty()).ok()?;
        // The descriptor may have been closed and used again meanwhile.
        let is_same = nix::sys::stat::fstat(&copy).ok()?.st_ino == u64::from(inode);
        is_same.then(|| copy.into())
    }
}

/// The descriptors of the processes that have been looked into. Listing takes a system call for each.
#[derive(Default)]
pub struct Owners(HashMap<u32, Descriptors>);

#[derive(Default)]
struct Descriptors {
    /// Each socket's inode, with the numbers that it has.
    sockets: HashMap<u32, Vec<u64>>,
    event_loops: Vec<u64>,
}

impl Owners {
    /// Forgets the processes that are gone.
    pub fn forget_ended(&mut self) {
        self.0.retain(|pid, _| Path::new(&format!("/proc/{pid}")).exists());
    }

    /// The holder of each socket, which is given with its cgroup, by inode. Of several processes that
    /// share one, it is the one that waits on it.
    pub fn find<'a>(
        &mut self,
        wanted: impl Iterator<Item = (&'a Path, u32)>,
    ) -> HashMap<u32, Holder> {
        let mut by_cgroup = HashMap::<&Path, Vec<u32>>::new();
        wanted.for_each(|(cgroup, inode)| by_cgroup.entry(cgroup).or_default().push(inode));
        let mut found = HashMap::<u32, Holder>::new();
        for (cgroup, inodes) in by_cgroup {
            let pids = cgroup::processes(cgroup);
            let holds =
                |pid, inode| self.0.get(pid).is_some_and(|known| known.sockets.contains_key(inode));
            let knows_all = inodes.iter().all(|inode| pids.iter().any(|pid| holds(pid, inode)));
            for pid in pids {
                let known = self.0.entry(pid).or_default();
                if !knows_all || known.sockets.len() < FEW {
                    *known = Descriptors::of(&pid.to_string());
                }
                for (inode, holder) in known.holders(pid, &inodes).unwrap_or_default() {
                    if found
                        .get(&inode)
                        .is_none_or(|other| other.owner.waiting < holder.owner.waiting)
                    {
                        found.insert(inode, holder);
                    }
                }
            }
        }
        found
    }
}

impl Descriptors {
    fn of(process: &str) -> Self {
        let mut all = Self::default();
        for entry in fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten() {
            let number = entry.file_name().to_str().and_then(|name| name.parse().ok());
            let Some((number, target)) = number.zip(fs::read_link(entry.path()).ok()) else {
                continue;
            };
            let target = target.to_string_lossy();
            let inode = target
                .strip_prefix("socket:[")
                .and_then(|rest| rest.strip_suffix(']')?.parse().ok());
            inode.into_iter().for_each(|inode| all.sockets.entry(inode).or_default().push(number));
            all.event_loops.extend((target == "anon_inode:[eventpoll]").then_some(number));
        }
        all
    }

    /// Those of the sockets that the process holds. `None` if it holds none, or may not be looked into.
    fn holders(&self, pid: u32, inodes: &[u32]) -> Option<Vec<(u32, Holder)>> {
        let held: Vec<_> =
            inodes.iter().filter_map(|inode| self.sockets.get_key_value(inode)).collect();
        held.first()?;
        // Reading this takes the same rights as copying a descriptor.
        fs::read(format!("/proc/{pid}/syscall")).ok()?;
        let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
        let program: std::sync::Arc<str> = String::from_utf8_lossy(name.trim_ascii_end()).into();
        let (blocked, watched) = (blocked_on(pid), in_epoll(pid, &self.event_loops));
        let waiting = |number: &u64| match (blocked.contains(number), watched.contains(number)) {
            (true, _) => Waiting::Blocked,
            (false, true) => Waiting::InEventLoop,
            (false, false) => Waiting::No,
        };
        let holder = |(&inode, numbers): (&u32, &Vec<u64>)| {
            let (waiting, descriptor) =
                numbers.iter().map(|number| (waiting(number), *number)).max()?;
            Some((
                inode,
                Holder { owner: Owner { pid, program: program.clone(), waiting }, descriptor },
            ))
        };
        Some(held.into_iter().filter_map(holder).collect())
    }
}

/// The inodes of the agent's own sockets.
pub fn own_sockets() -> HashSet<u32> {
    Descriptors::of("self").sockets.into_keys().collect()
}

/// The descriptors that its threads are reading from, or are polling for input.
fn blocked_on(pid: u32) -> HashSet<u64> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let of_thread = |thread: fs::DirEntry| {
        // The call's number, and then its arguments.
        let call = fs::read_to_string(thread.path().join("syscall")).ok()?;
        let mut words = call.split_whitespace();
        let number: c_long = words.next()?.parse().ok()?;
        let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
        let (first, second) = (argument()?, argument()?);
        let memory = |at: u64, length: u64| {
            let mut bytes = vec![0; length as usize];
            File::open(thread.path().join("mem")).ok()?.read_exact_at(&mut bytes, at).ok()?;
            Some(bytes)
        };
        let (polls, selects) = POLLS_AND_SELECTS;
        if polls.contains(&number) {
            let entries = memory(first, second.min(MAX_POLLED) * 8)?;
            let entries = entries.chunks_exact(8).map(bytemuck::pod_read_unaligned::<[u32; 2]>);
            let for_input = entries.filter(|&[_, events]| events as i16 & libc::POLLIN != 0);
            Some(for_input.map(|[descriptor, _]| descriptor.into()).collect())
        } else if selects.contains(&number) {
            let count = first.min(MAX_POLLED);
            let set = memory(second, count.div_ceil(8))?;
            Some((0..count).filter(|bit| set[*bit as usize / 8] >> (bit % 8) & 1 != 0).collect())
        } else {
            READS.contains(&number).then(|| vec![first])
        }
    };
    threads.filter_map(of_thread).flatten().collect()
}

/// The descriptors that its event loops watch for input.
fn in_epoll(pid: u32, event_loops: &[u64]) -> HashSet<u64> {
    let watched = |line: &str| {
        let mut words = line.strip_prefix("tfd:")?.split_whitespace();
        let descriptor: u64 = words.next()?.parse().ok()?;
        let events = u32::from_str_radix(words.nth(1)?, 16).ok()?;
        (events & libc::EPOLLIN as u32 != 0).then_some(descriptor)
    };
    let mut all = HashSet::new();
    for number in event_loops {
        let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{number}")).unwrap_or_default();
        all.extend(info.lines().filter_map(watched));
    }
    all
}
