//! The calls that no safe wrapper covers. All of the agent's `unsafe` is here.
#![allow(unsafe_code)]

use std::{
    ffi::CStr,
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd, RawFd},
        unix::process::CommandExt,
    },
    process::Command,
    time::Duration,
};

use nix::{
    errno::Errno,
    libc,
    sys::{
        resource::{Resource, setrlimit},
        signal::{SigSet, Signal},
        time::TimeSpec,
    },
    unistd::{Gid, Pid, Uid, setgid, setgroups, setuid},
};
use socket2::{Domain, Socket, Type};
use tokio::io::{Interest, unix::AsyncFd};

/// Lets aya copy a plain type in and out of a map.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises what aya needs: no padding, and any bytes are a valid value.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

/// Waits for a descriptor that is read by other means.
#[derive(Debug)]
pub struct Readable(AsyncFd<OwnedFd>);

impl Readable {
    pub fn of(source: &impl AsFd) -> io::Result<Self> {
        let copy = source.as_fd().try_clone_to_owned()?;
        // SAFETY: it owns `copy`, which nothing else can close or replace.
        Ok(Self(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?))
    }

    /// Calls `read` until it no longer fails with `WouldBlock`, and waits in between.
    pub async fn retry<T>(&self, read: impl Fn() -> io::Result<T>) -> io::Result<T> {
        self.0.async_io(Interest::READABLE, |_| read()).await
    }

    /// Returns when something new has arrived. Read all of it before waiting again.
    pub async fn arrival(&self) {
        match self.0.readable().await {
            Ok(mut ready) => ready.clear_ready(),
            // The runtime is shutting down.
            Err(_) => std::future::pending().await,
        }
    }
}

/// The cookie of this process's network namespace.
pub fn netns_cookie() -> io::Result<u64> {
    netns_cookie_of(&Socket::new(Domain::UNIX, Type::DGRAM, None)?)
}

/// The cookie of the network namespace that a socket was made in.
pub fn netns_cookie_of(socket: &Socket) -> io::Result<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    socket_option(socket, SO_NETNS_COOKIE)
}

/// How many packets have come for a socket, and were dropped by its filter or for lack of room.
pub fn dropped_packets(socket: &Socket) -> io::Result<u32> {
    const SO_MEMINFO: libc::c_int = 55;
    socket_option(socket, SO_MEMINFO).map(|[.., drops]: [u32; 9]| drops)
}

fn socket_option<T: bytemuck::Pod>(socket: &Socket, name: libc::c_int) -> io::Result<T> {
    let (mut value, mut length) = (T::zeroed(), size_of::<T>() as libc::socklen_t);
    // SAFETY: `value` is `length` bytes long and may hold any, and both outlive the call.
    Errno::result(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            name,
            (&raw mut value).cast(),
            &raw mut length,
        )
    })?;
    Ok(value)
}

/// An interface's driver. `/sys` would answer for the namespace that mounted it, not for ours.
pub fn driver_of(interface: &str) -> io::Result<String> {
    const ETHTOOL_GDRVINFO: u32 = 3;
    // `struct ethtool_drvinfo`: the command, then the driver's name, in 196 bytes.
    let mut info = [0_u32; 49];
    info[0] = ETHTOOL_GDRVINFO;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: info.as_mut_ptr().cast() },
    };
    for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *slot = byte as libc::c_char;
    }
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    // SAFETY: `request` names an interface and points at `info`, which has the size the kernel fills.
    Errno::result(unsafe {
        libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request)
    })?;
    let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(&info[1..])).unwrap_or_default();
    Ok(name.to_string_lossy().into_owned())
}

/// What has been written to a TCP socket, and not yet acknowledged by its peer.
pub fn unacknowledged_bytes(socket: RawFd) -> Option<u32> {
    let mut bytes = 0_u32;
    // SAFETY: SIOCOUTQ, which has the number of TIOCOUTQ, writes one integer to `bytes`.
    (unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &raw mut bytes) } == 0).then_some(bytes)
}

/// The ids of the programs on one hook of a cgroup, and the flags that its own were attached with.
/// With `inherited`, they are all that run there.
pub fn attached_programs(
    cgroup: &File,
    attach_type: u32,
    inherited: bool,
) -> io::Result<(Vec<u32>, u32)> {
    const BPF_PROG_QUERY: libc::c_long = 16;
    /// `bpf_attr` for this command. Newer kernels write to the fields in `rest`.
    #[repr(C)]
    #[derive(Default)]
    struct Query {
        target: u32,
        attach_type: u32,
        flags: [u32; 2],
        ids: u64,
        count: u32,
        rest: [u32; 9],
    }
    // A hook of one cgroup holds at most 64 programs, and few cgroups above it hold any.
    let mut ids = [0_u32; 256];
    let mut query = Query {
        target: cgroup.as_raw_fd() as u32,
        attach_type,
        flags: [inherited.into(), 0],
        ids: ids.as_mut_ptr() as u64,
        count: ids.len() as u32,
        ..Query::default()
    };
    // SAFETY: `query` has the size that is given, and points at room for `count` ids.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, BPF_PROG_QUERY, &raw mut query, size_of::<Query>())
    })?;
    Ok((ids.into_iter().take(query.count as usize).collect(), query.flags[1]))
}

/// The socket's peer as `getpeername` would give it, but even while its handshake still runs.
pub fn intended_peer(socket: &socket2::Socket) -> io::Result<std::net::SocketAddr> {
    // The kernel refuses more room than the address takes.
    let size = socket.local_addr()?.len();
    // SAFETY: the storage has room for any address, and the kernel fills in `size` bytes of it.
    let ((), peer) = unsafe {
        socket2::SockAddr::try_init(|storage, length| {
            *length = size;
            let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERNAME);
            Errno::result(libc::getsockopt(
                socket.as_raw_fd(),
                level,
                name,
                storage.cast(),
                length,
            ))?;
            Ok(())
        })
    }?;
    let peer = peer.as_socket().ok_or(io::ErrorKind::InvalidData)?;
    Ok((peer.ip().to_canonical(), peer.port()).into())
}

/// Gives freed heap back to the kernel, which the allocator does by itself only while it is busy.
pub fn release_free_memory() {
    // SAFETY: it takes a plain flag and touches only the allocator's own state.
    unsafe { mimalloc::sys::mi_collect(true) };
}

/// Runs `work` on a thread of its own that cannot open a file. A seccomp filter binds only that
/// thread, and ends with it. Where no filter can be set, `work` simply can open files.
pub fn without_files<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_openat as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOENT as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let confined = || {
        let program = libc::sock_fprog { len: 4, filter: filter.as_ptr().cast_mut() };
        _ = nix::sys::prctl::set_no_new_privs();
        // SAFETY: `program` points at its four steps, which the kernel copies.
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
        work()
    };
    std::thread::scope(|scope| scope.spawn(confined).join()).expect("a panic ends the process")
}

/// Sends a signal by its number, since nix has no names for the real-time ones.
pub fn send_signal(process: Pid, signal: i32) {
    // SAFETY: it takes plain numbers.
    unsafe { libc::kill(process.as_raw(), signal) };
}

/// Takes `signal`, which must be blocked, if it is pending or arrives within `timeout`.
pub fn take_signal(signal: i32, timeout: Duration) -> bool {
    let (mut set, timeout) = (*SigSet::empty().as_ref(), TimeSpec::from(timeout));
    // SAFETY: `set` is an initialised set, and it and `timeout` outlive the calls.
    unsafe {
        libc::sigaddset(&raw mut set, signal);
        libc::sigtimedwait(&raw const set, std::ptr::null_mut(), timeout.as_ref()) == signal
    }
}

/// Ends this process by `signal`, with no core dump. It returns in the first process of a PID
/// namespace, which the kernel shields from its own signals.
pub fn die_of(signal: i32) {
    _ = nix::sys::prctl::set_dumpable(false);
    let mut set = *SigSet::empty().as_ref();
    // SAFETY: the default action runs none of our code, and `set` is an initialised set.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::sigaddset(&raw mut set, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const set, std::ptr::null_mut());
        libc::raise(signal);
    }
}

/// What a child does to itself before it runs its program.
#[derive(Debug, Default)]
pub struct ChildSetup {
    /// The `cgroup.procs` of the cgroup to join.
    pub cgroup: Option<File>,
    /// Soft and hard limits.
    pub limits: Vec<(Resource, (u64, u64))>,
    pub user: Option<(Uid, Gid, Vec<Gid>)>,
    /// The signals to block. By default none is.
    pub signal_mask: Option<SigSet>,
    /// The child is killed when the thread that starts it ends, in this process.
    pub dies_with: Option<Pid>,
}

impl ChildSetup {
    pub fn apply_to(mut self, command: &mut Command) {
        let setup = move || {
            // Our allocator turns huge pages off for the process, and the child would inherit that.
            _ = nix::sys::prctl::set_thp_disable(false);
            if let Some(procs) = &mut self.cgroup {
                procs.write_all(b"0")?;
            }
            for &(resource, (soft, hard)) in &self.limits {
                setrlimit(resource, soft, hard)?;
            }
            if let Some((uid, gid, groups)) = &self.user {
                setgroups(groups)?;
                setgid(*gid)?;
                setuid(*uid)?;
            }
            if let Some(parent) = self.dies_with {
                // A change of user would clear this, so it comes after.
                nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
                if Pid::parent() != parent {
                    return Err(Errno::ESRCH.into());
                }
            }
            Ok(self.signal_mask.unwrap_or(SigSet::empty()).thread_set_mask()?)
        };
        // SAFETY: between fork and exec it only makes system calls, with no allocation or lock.
        unsafe { command.pre_exec(setup) };
    }
}

/// Call it before any other thread starts.
pub fn set_variable(name: &str, value: &str) {
    // SAFETY: no other thread can be reading the environment.
    unsafe { std::env::set_var(name, value) };
}
