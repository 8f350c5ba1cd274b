//! The process that holds a socket: whether it waits to read from it, and a copy of its descriptor.
//!
//! To TCP, a download whose server has vanished looks just like an idle connection. Only its owner
//! shows the difference. All of this takes the rights of a debugger, and without them finds nobody.

use std::{
    collections::HashSet,
    fs::{self, File},
    os::unix::fs::FileExt,
};

use nix::libc::{self, c_long};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use socket2::Socket;

const READS: [c_long; 5] =
    [libc::SYS_read, libc::SYS_readv, libc::SYS_recvfrom, libc::SYS_recvmsg, libc::SYS_splice];
#[cfg(target_arch = "x86_64")]
const POLLS_AND_SELECTS: (&[c_long], &[c_long]) =
    (&[libc::SYS_ppoll, libc::SYS_poll], &[libc::SYS_pselect6, libc::SYS_select]);
#[cfg(not(target_arch = "x86_64"))]
const POLLS_AND_SELECTS: (&[c_long], &[c_long]) = (&[libc::SYS_ppoll], &[libc::SYS_pselect6]);
/// Of one `poll` or `select`, only so many descriptors are looked at.
const MAX_POLLED: u64 = 4_096;

/// Each descriptor of a process that is a socket, after that socket's inode.
pub fn sockets(process: &str) -> Vec<(u32, u64)> {
    let inode = |target: &str| target.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok();
    descriptors(process).filter_map(|(number, target)| Some((inode(&target)?, number))).collect()
}

/// A copy of each of these sockets that the process is waiting to read from, by inode.
pub fn awaited(pid: u32, wanted: &HashSet<u32>) -> Vec<(u32, Socket)> {
    let mut held = sockets(&pid.to_string());
    held.retain(|(inode, _)| wanted.contains(inode));
    if held.is_empty() {
        return Vec::new();
    }
    let awaited: HashSet<_> = blocked_on(pid).into_iter().chain(in_epoll(pid)).collect();
    let copy = |(inode, number): (u32, u64)| {
        let process = pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
        let copy = pidfd_getfd(process, number as i32, PidfdGetfdFlags::empty()).ok()?;
        // The descriptor may have been closed and used again meanwhile.
        let is_same = nix::sys::stat::fstat(&copy).ok()?.st_ino == u64::from(inode);
        is_same.then(|| (inode, copy.into()))
    };
    held.into_iter().filter(|(_, number)| awaited.contains(number)).filter_map(copy).collect()
}

fn descriptors(process: &str) -> impl Iterator<Item = (u64, String)> + use<> {
    fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten().filter_map(|it| {
        let target = fs::read_link(it.path()).ok()?.into_os_string().into_string().ok()?;
        Some((it.file_name().to_str()?.parse().ok()?, target))
    })
}

/// The descriptors that its threads are reading from, or are polling for input.
fn blocked_on(pid: u32) -> Vec<u64> {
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
            Some((0..count).filter(|it| set[*it as usize / 8] >> (it % 8) & 1 != 0).collect())
        } else {
            READS.contains(&number).then(|| vec![first])
        }
    };
    threads.filter_map(of_thread).flatten().collect()
}

/// The descriptors that its event loops watch for input.
fn in_epoll(pid: u32) -> Vec<u64> {
    let loops = descriptors(&pid.to_string()).filter(|(_, it)| it == "anon_inode:[eventpoll]");
    let watched = |line: &str| {
        let mut words = line.strip_prefix("tfd:")?.split_whitespace();
        let descriptor: u64 = words.next()?.parse().ok()?;
        let events = u32::from_str_radix(words.nth(1)?, 16).ok()?;
        (events & libc::EPOLLIN as u32 != 0).then_some(descriptor)
    };
    let mut all = Vec::new();
    for (number, _) in loops {
        let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{number}")).unwrap_or_default();
        all.extend(info.lines().filter_map(watched));
    }
    all
}
