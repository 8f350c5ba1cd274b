//! The embedded eBPF object: its programs, and where they are attached.

use std::{fs::File, path::Path};

use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::Map,
    programs::{
        CgroupAttachMode, CgroupSock, CgroupSockAddr, CgroupSockopt, Program, ProgramError,
        SockOps, Xdp, XdpMode, cgroup_sock_addr::CgroupSockAddrLink,
    },
};
use nix::{
    libc::{EBUSY, EEXIST},
    sys::resource::{Resource, getrlimit, setrlimit},
};

use super::{Maps, OwnSockets, Plan, Reports, cgroup, preflight, sys, xdp::Interface};

/// Built from `breaker-ebpf` by `cargo xtask build`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/breaker.bpf.o");
/// A link never replaces another program, and other programs may join it on the same hook.
const AS_LINK: CgroupAttachMode = CgroupAttachMode::Single;

/// The programs. Dropping this detaches them all.
#[derive(Debug)]
pub struct Hooks {
    object: Ebpf,
    /// The IPv4 and IPv6 connect hooks, in the form that this kernel accepts from us.
    connect: [&'static str; 2],
    /// Each attached interface, with its mode.
    pub interfaces: Vec<String>,
}

pub struct Loaded {
    pub hooks: Hooks,
    pub maps: Maps,
    pub reports: Reports,
    pub own_sockets: OwnSockets,
}

impl Loaded {
    pub fn new(plan: &Plan) -> Result<Self> {
        let debug = tracing::enabled!(tracing::Level::DEBUG);
        // At level 0 the verifier drops the debug lines as dead code.
        let log_level = if debug { u8::MAX } else { 0 };
        let mut loader = loader_without_kernel_types()?;
        loader.override_global(aya_log::LEVEL, &log_level, true);
        if !debug {
            loader.map_max_entries("AYA_LOGS", 1);
        }
        if !plan.per_pod {
            loader.map_max_entries("PODS", 1).map_max_entries("REACHED", 1);
        }
        let object = loader.load(OBJECT).context("the kernel did not accept the maps")?;
        let connect = if preflight::has_perfmon() {
            ["connect4", "connect6"]
        } else {
            ["connect4_plain", "connect6_plain"]
        };
        let mut hooks = Hooks { object, connect, interfaces: Vec::new() };
        hooks
            .load_programs(plan)
            .map_err(end_of_verifier_log)
            .context("the kernel did not accept the hooks; please report this, with `uname -r`")?;

        let log = debug.then(|| aya_log::EbpfLogger::init(&mut hooks.object)).transpose()?;
        let pods_root =
            plan.cgroup.as_deref().filter(|_| plan.per_pod).map(cgroup::id_of).transpose()?;
        let mut take = |name: &str| -> Result<Map> {
            hooks.object.take_map(name).with_context(|| format!("no map {name}"))
        };
        let maps = Maps::new(&mut take, pods_root)?;
        let reports = Reports::new(take("EVENTS")?, log)?;
        let own_sockets = OwnSockets::new(take("ATTEMPTS")?)?;
        sys::release_free_memory();
        Ok(Self { hooks, maps, reports, own_sockets })
    }
}

impl Hooks {
    fn program<'a, T>(&'a mut self, name: &str) -> Result<&'a mut T>
    where
        &'a mut T: TryFrom<&'a mut Program, Error = ProgramError>,
    {
        Ok(self
            .object
            .program_mut(name)
            .with_context(|| format!("no program {name}"))?
            .try_into()?)
    }

    fn load_programs(&mut self, plan: &Plan) -> Result<()> {
        if plan.cgroup.is_some() {
            self.program::<CgroupSockAddr>(self.connect[0])?.load()?;
            self.program::<CgroupSockAddr>(self.connect[1])?.load()?;
            self.program::<SockOps>("handshake")?.load()?;
            self.program::<CgroupSock>("release")?.load()?;
            self.program::<CgroupSockopt>("socket_error")?.load()?;
        }
        if !plan.interfaces.is_empty() {
            self.program::<Xdp>("reset_syn")?.load()?;
        }
        Ok(())
    }

    pub fn attach(&mut self, path: &Path) -> Result<()> {
        let mut attach_all = || -> Result<()> {
            let cgroup = File::open(path)?;
            // The observers go first, so that no admitted handshake goes unseen.
            self.program::<SockOps>("handshake")?.attach(&cgroup, AS_LINK)?;
            self.program::<CgroupSock>("release")?.attach(&cgroup, AS_LINK)?;
            self.program::<CgroupSockopt>("socket_error")?.attach(&cgroup, AS_LINK)?;
            self.program::<CgroupSockAddr>(self.connect[0])?.attach(&cgroup, AS_LINK)?;
            self.program::<CgroupSockAddr>(self.connect[1])?.attach(&cgroup, AS_LINK)?;
            Ok(())
        };
        attach_all().with_context(|| cannot_attach(path))
    }

    /// Attaches the IPv4 connect hook alone, until the link is dropped.
    pub(super) fn attach_briefly(&mut self, path: &Path) -> Result<CgroupSockAddrLink> {
        let program = self.program::<CgroupSockAddr>(self.connect[0])?;
        let link =
            program.attach(File::open(path)?, AS_LINK).with_context(|| cannot_attach(path))?;
        Ok(program.take_link(link)?)
    }

    /// Says in which mode.
    pub fn attach_xdp(&mut self, interface: &Interface) -> Result<String> {
        let Interface { name, index, modes } = interface;
        let mut failure = None;
        for &mode in *modes {
            match self.program::<Xdp>("reset_syn")?.attach_to_if_index(*index, mode) {
                Ok(_) => {
                    let attached = format!(
                        "{name} ({})",
                        if mode == XdpMode::Skb { "generic" } else { "native" }
                    );
                    self.interfaces.push(attached.clone());
                    return Ok(attached);
                }
                Err(ProgramError::SyscallError(error))
                    if matches!(error.io_error.raw_os_error(), Some(EBUSY | EEXIST)) =>
                {
                    bail!(
                        "kernel.xdp: {name} holds another XDP program, which stays; `ip link show {name}` names it. \
                     Remove that program, or take {name} out of the list"
                    )
                }
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.context("no XDP mode to try")?)
            .with_context(|| format!("kernel.xdp: cannot attach to {name}"))
    }
}

fn cannot_attach(path: &Path) -> String {
    format!(
        "cannot attach to {}; if a program is attached there or above without BPF_F_ALLOW_MULTI, it admits no other \
         (`bpftool cgroup tree` lists them)",
        path.display()
    )
}

/// aya's only constructor parses the kernel's type information, which would triple our peak memory,
/// and does without if it cannot open the file. The hooks read no kernel structure, so for that one
/// call no file can be opened. No other thread is at work yet.
fn loader_without_kernel_types<'a>() -> Result<EbpfLoader<'a>> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, 0, hard)?;
    let loader = EbpfLoader::new();
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
    Ok(loader)
}

/// The log runs to thousands of lines, and the complaint is near its end.
fn end_of_verifier_log(error: anyhow::Error) -> anyhow::Error {
    let text = format!("{error:#}");
    let lines: Vec<_> = text.lines().collect();
    anyhow!("{}", lines[lines.len().saturating_sub(12)..].join("\n"))
}
