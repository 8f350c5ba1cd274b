//! One test's own network, files and cgroups.

use std::{
    fs,
    io::{self, ErrorKind},
    net::{SocketAddr, TcpStream},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
    time::{Duration, Instant},
};

use nix::{
    libc::ECONNREFUSED,
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use socket2::Socket;
use tempfile::TempDir;

use crate::{PATIENCE, PROXY, Sockets, address, ms, sh};

/// Every address in 192.0.2.0/24 and 203.0.113.0/24 is local, and so are these.
const OTHER_ADDRESSES: [&str; 4] =
    ["2001:db8::1/128", "2001:db8::2/128", "169.254.7.7/32", "192.88.99.1/32"];

pub struct Lab {
    files: TempDir,
    /// Holds `guarded`, and the agent's own cgroup.
    pub cgroup: PathBuf,
    pub guarded: PathBuf,
    /// The agent's binary, at a path that any user can reach.
    pub binary: PathBuf,
    sockets: OnceLock<Sockets>,
}

/// How a `connect()` went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dial {
    Connected,
    /// Errno 111.
    Refused,
    /// It was still pending when the client gave up.
    Hung,
    Failed(i32),
}

impl Dial {
    pub fn of<T>(result: io::Result<T>) -> Self {
        match result.map_err(|error| error.raw_os_error()) {
            Ok(_) => Self::Connected,
            Err(Some(ECONNREFUSED)) => Self::Refused,
            Err(Some(errno)) => Self::Failed(errno),
            Err(None) => Self::Hung,
        }
    }
}

impl Lab {
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
            .expect("this needs root, to make namespaces and load eBPF: run it with `cargo xtask`");
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
            .unwrap();
        let files = tempfile::Builder::new().prefix("breaker-lab-").tempdir().unwrap();
        fs::set_permissions(files.path(), fs::Permissions::from_mode(0o777)).unwrap();
        let cgroup = own_cgroup().join(files.path().file_name().unwrap());
        let lab = Self {
            guarded: cgroup.join("guarded"),
            binary: files.path().join("breaker-agent"),
            cgroup,
            files,
            sockets: OnceLock::new(),
        };
        fs::create_dir_all(&lab.guarded).expect("this needs a writable cgroup v2");
        fs::create_dir(lab.cgroup.join("agent")).unwrap();

        let built = std::env::var_os("BREAKER_BIN")
            .map_or_else(|| Self::program().with_file_name("breaker-agent"), PathBuf::from);
        bind(&built, &lab.write("breaker-agent", ""));
        bind(&lab.write("hosts", "127.0.0.1 localhost\n"), "/etc/hosts".as_ref());
        bind(
            &lab.write("resolv.conf", "nameserver 127.0.0.53\noptions timeout:1\n"),
            "/etc/resolv.conf".as_ref(),
        );
        bind(
            &lab.write("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
            "/etc/nsswitch.conf".as_ref(),
        );
        let others =
            OTHER_ADDRESSES.map(|address| format!("address add {address} dev lo\n")).concat();
        sh(&format!(
            "ip -batch - <<END\nlink set lo up\naddress add 192.0.2.1/24 dev lo\naddress add 203.0.113.1/24 dev lo\n{others}END"
        ));
        await_ipv6("lo");
        lab
    }

    /// The `lab` program, which lies beside the tests' `deps` folder.
    pub fn program() -> PathBuf {
        let current = std::env::current_exe().unwrap();
        current
            .ancestors()
            .skip(1)
            .map(|folder| folder.join("lab"))
            .find(|path| path.is_file())
            .expect("`lab` is not built")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.files.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// A config with one proxied upstream, `web`, where 3 failures trip and the wait is 2 s.
    /// `policy` and `upstream` are more lines for those tables, and replace these values.
    pub fn proxied(endpoints: &[&str], policy: &str, upstream: &str) -> String {
        Self::direct(endpoints, policy, &format!("listen = \"{PROXY}\"\n{upstream}"))
    }

    /// Like [`Lab::proxied`], with no proxy port.
    pub fn direct(endpoints: &[&str], policy: &str, upstream: &str) -> String {
        format!("{}[upstreams.web]\nendpoints = {endpoints:?}\n{upstream}\n", Self::policy(policy))
    }

    /// The `[circuit_breaker]` table of those configs.
    pub fn policy(policy: &str) -> String {
        let is_set = |key: &str| policy.lines().any(|line| line.trim().starts_with(key));
        let usual = [("enabled", "true"), ("failure_threshold", "3"), ("reset_timeout", "2")];
        let usual: String = usual
            .iter()
            .filter(|(key, _)| !is_set(key))
            .map(|(key, value)| format!("{key} = {value}\n"))
            .collect();
        format!("[circuit_breaker]\n{usual}{policy}\n")
    }

    /// Drops every packet to `target`.
    pub fn black_hole(&self, target: &str) {
        self.filter(target, "input", "drop");
    }

    /// Answers with an ICMP error from this same host, as kube-proxy does for an empty Service.
    pub fn reject(&self, target: &str) {
        self.filter(target, "output", "reject");
    }

    pub fn heal(&self, target: &str) {
        sh(&format!("nft delete table inet {}", table_for(target)));
    }

    fn filter(&self, target: &str, hook: &str, verdict: &str) {
        let (at, table) = (address(target), table_for(target));
        let rule = format!(
            "{} daddr {} tcp dport {} {verdict}",
            if at.is_ipv4() { "ip" } else { "ip6" },
            at.ip(),
            at.port()
        );
        sh(&format!(
            "nft 'table inet {table} {{ chain faults {{ type filter hook {hook} priority 0; {rule}; }}; }}'"
        ));
    }

    /// A command that runs in `cgroup`, as the process that is spawned.
    pub fn command_in(cgroup: &Path, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo 0 > "$0/cgroup.procs" && exec "$@""#]).arg(cgroup).arg(program);
        let inherited = [
            "SUDO_UID",
            "SUDO_GID",
            "http_proxy",
            "https_proxy",
            "HTTP_PROXY",
            "HTTPS_PROXY",
            "no_proxy",
            "NO_PROXY",
        ];
        inherited.iter().for_each(|name| _ = command.env_remove(name));
        command
    }

    /// A command that runs in the guarded cgroup.
    pub fn guarded(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        Self::command_in(&self.guarded, program)
    }

    /// A new socket of the guarded cgroup.
    pub fn socket(&self, ipv6: bool, udp: bool) -> Socket {
        self.sockets().make(ipv6, udp)
    }

    /// It makes sockets of the guarded cgroup.
    pub fn sockets(&self) -> &Sockets {
        self.sockets.get_or_init(|| Sockets::of(&self.guarded))
    }

    /// Returns once some client in the lab has sent a SYN that is not answered yet.
    pub fn await_waiting_handshake(&self) {
        crate::until("a handshake waits", || {
            sockets_in_lab().iter().any(|socket| socket.is_connecting)
        });
    }

    /// A non-blocking connect from the guarded cgroup.
    pub fn connect(&self, target: &str, limit: Duration) -> io::Result<TcpStream> {
        let target = address(target);
        let socket = self.socket(target.is_ipv6(), false);
        socket.connect_timeout(&target.into(), limit)?;
        Ok(socket.into())
    }

    /// A client that gives up after 600 ms, which is long enough to count.
    pub fn dial(&self, target: &str) -> Dial {
        self.sockets().dial(target)
    }

    /// A blocking connect, and how long it took.
    pub fn dial_blocking(&self, target: &str) -> (Dial, Duration) {
        let target: SocketAddr = address(target);
        let (socket, start) = (self.socket(target.is_ipv6(), false), Instant::now());
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        (Dial::of(socket.connect(&target.into())), start.elapsed())
    }

    /// Black-holes `target`, and has `failures` clients give up on it.
    pub fn fail(&self, target: &str, failures: usize) {
        self.black_hole(target);
        assert_eq!(crate::together(failures, |_| self.dial(target)), vec![Dial::Hung; failures]);
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.sockets.take();
        // Every process in there is one that this lab started.
        let start = Instant::now();
        while remove_cgroup(&self.cgroup).is_err_and(|error| error.kind() != ErrorKind::NotFound)
            && start.elapsed() < PATIENCE
        {
            std::thread::sleep(ms(10));
        }
        for mounted in [
            self.binary.as_path(),
            "/etc/hosts".as_ref(),
            "/etc/resolv.conf".as_ref(),
            "/etc/nsswitch.conf".as_ref(),
        ] {
            _ = umount2(mounted, MntFlags::MNT_DETACH);
        }
    }
}

/// `cgroup.kill` would be shorter, but Linux 5.10 lacks it.
fn remove_cgroup(path: &Path) -> io::Result<()> {
    for pid in fs::read_to_string(path.join("cgroup.procs"))?.lines() {
        _ = pid
            .parse()
            .ok()
            .filter(|&pid| pid > 0)
            .map(|pid| kill(Pid::from_raw(pid), Signal::SIGKILL));
    }
    for entry in fs::read_dir(path)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove_cgroup(&entry.path())?;
    }
    fs::remove_dir(path)
}

/// One line of the kernel's list of TCP sockets.
pub(crate) struct Listed {
    pub is_connecting: bool,
    pub unacknowledged: u32,
}

/// The IPv4 sockets of the lab that this thread is in.
pub(crate) fn sockets_in_lab() -> Vec<Listed> {
    const SYN_SENT: &str = "02";
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let unacknowledged = u32::from_str_radix(&fields[4][..8], 16).unwrap();
        Listed { is_connecting: fields[3] == SYN_SENT, unacknowledged }
    };
    fs::read_to_string("/proc/thread-self/net/tcp").unwrap().lines().skip(1).map(parse).collect()
}

/// Waits until the IPv6 addresses of a device in this thread's namespace can be used. The kernel
/// finishes adding them in the background, even where it looks for no duplicate.
pub(crate) fn await_ipv6(device: &str) {
    /// The flags `RTF_LOCAL`, `RTF_NONEXTHOP` and `RTF_UP`.
    const LOCAL_ROUTE: &str = " 80200001 ";
    let read = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap();
    crate::until("each IPv6 address has its local route", || {
        let (addresses, routes) = (read("if_inet6"), read("ipv6_route"));
        let local = Vec::from_iter(routes.lines().filter(|route| route.contains(LOCAL_ROUTE)));
        let mut addresses = addresses.lines().filter(|line| line.ends_with(&format!(" {device}")));
        addresses.all(|line| local.iter().any(|route| route[..32] == line[..32]))
    });
}

fn table_for(target: &str) -> String {
    format!("t_{}", target.replace(|c: char| !c.is_ascii_alphanumeric(), "_"))
}

fn bind(file: &Path, over: &Path) {
    mount(Some(file), over, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap_or_else(|error| {
        panic!("cannot mount {} over {}: {error}", file.display(), over.display())
    });
}

fn own_cgroup() -> PathBuf {
    let mounts = fs::read_to_string("/proc/thread-self/mounts").unwrap();
    let mount = mounts
        .lines()
        .map(|line| line.split(' ').collect::<Vec<_>>())
        .find(|fields| fields[2] == "cgroup2");
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap();
    Path::new(mount.expect("this needs cgroup v2")[1])
        .join(cgroups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap())
}
