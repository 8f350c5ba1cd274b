//! The embedded eBPF object: its programs, and where they are attached.

use std::{
    fs::File,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::Map,
    programs::{
        CgroupAttachMode, CgroupSock, CgroupSockAddr, Program, ProgramError, SockOps, Xdp, XdpMode,
        cgroup_sock::CgroupSockLink, cgroup_sock_addr::CgroupSockAddrLink, sock_ops::SockOpsLink,
    },
};
use nix::libc::{EBUSY, EEXIST};

use super::{
    btf, cgroup,
    loopback::Loopbacks,
    maps::{Maps, OwnSockets},
    preflight::{self, Way},
    reports::RingBuffers,
    sys,
    traffic::{Inspection, TrafficHooks},
    xdp::Interface,
};

/// Built from `breaker-ebpf` by `cargo xtask build`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/breaker.bpf.o");
/// A link never replaces another program, and other programs may join it on the same hook.
const AS_LINK: CgroupAttachMode = CgroupAttachMode::Single;

/// Away from a node, only successes with addresses that have no circuit yet are remembered.
const REACHED_WITHOUT_PODS: u32 = 1_024;

/// Where the hooks go.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    pub cgroup: Option<PathBuf>,
    /// `cgroup` holds a node's pods, and each has circuits of its own.
    pub per_pod: bool,
    pub interfaces: Vec<String>,
    /// There is to be room for noting which program dials each address.
    pub notes_programs: bool,
}

/// The programs. Dropping this detaches them all.
pub struct Hooks {
    object: Ebpf,
    /// What the cgroup programs' names end in, for this kernel and these privileges.
    form: &'static str,
    /// `None` unless the hooks refuse by a rewrite.
    pub loopbacks: Option<Loopbacks>,
    links: Option<(SockOpsLink, CgroupSockLink, [CgroupSockAddrLink; 4])>,
    traffic: TrafficHooks,
    /// Each attached interface, with its mode.
    pub interfaces: Vec<String>,
}

pub struct Loaded {
    pub hooks: Hooks,
    pub maps: Maps,
    pub buffers: RingBuffers,
    pub own_sockets: OwnSockets,
}

impl Loaded {
    pub fn new(placement: &Placement) -> Result<Self> {
        let way = Way::probe()?;
        if !placement.interfaces.is_empty() {
            preflight::xdp()?;
        }
        let debug = tracing::enabled!(tracing::Level::DEBUG);
        // At level 0 the verifier drops the debug lines as dead code.
        let log_level = if debug { u8::MAX } else { 0 };
        // aya's only constructor parses the kernel's type information if it can open the file. The
        // hooks need none of it, and it would add 17 MiB and 40 ms to every start.
        let mut loader = sys::without_files(EbpfLoader::new);
        loader.override_global(aya_log::LEVEL, &log_level, true);
        if !debug {
            loader.map_max_entries("AYA_LOGS", 1);
        }
        if !placement.per_pod {
            loader.map_max_entries("PODS", 1).map_max_entries("REACHED", REACHED_WITHOUT_PODS);
            loader.map_max_entries("TARGETS", 1);
        }
        if placement.interfaces.is_empty() {
            loader.map_max_entries("SENDERS", 1);
        }
        if !placement.notes_programs {
            loader.map_max_entries("PROGRAMS", 1);
        }
        if way == Way::Errno {
            loader.map_max_entries("DEAD_LOOPBACKS", 1);
        }
        let mut object = loader.load(OBJECT).with_context(|| preflight::no_room_for_maps(way))?;
        let full = preflight::has_perfmon();
        let form = match (way, full) {
            (Way::Errno, true) => "",
            (Way::Errno, false) => "_plain",
            (Way::Rewrite, true) => "_legacy",
            (Way::Rewrite, false) => "_legacy_plain",
        };
        let traffic = TrafficHooks::new(object.take_map("TRAFFIC").context("no map TRAFFIC")?)?;
        let mut hooks =
            Hooks { object, form, loopbacks: None, links: None, traffic, interfaces: Vec::new() };
        hooks
            .load_programs(placement)
            .map_err(end_of_verifier_log)
            .context("the kernel did not accept the hooks; please report this, with `uname -r`")?;

        let log = debug.then(|| aya_log::EbpfLogger::init(&mut hooks.object)).transpose()?;
        let cgroup = placement.cgroup.as_deref().map_or(Ok(0), cgroup::id_of)?;
        let mut take = |name: &str| -> Result<Map> {
            hooks.object.take_map(name).with_context(|| format!("no map {name}"))
        };
        let offsets = (full && placement.cgroup.is_some()).then(btf::error_offsets).flatten();
        let maps = Maps::new(&mut take, way, cgroup, placement.per_pod, offsets)?;
        let buffers = RingBuffers::new(take("EVENTS")?, take("DNS_MESSAGES")?, log)?;
        let own_sockets = OwnSockets::new(take("ATTEMPTS")?)?;
        if way == Way::Rewrite && placement.cgroup.is_some() {
            hooks.loopbacks = Some(Loopbacks::new(take("DEAD_LOOPBACKS")?)?);
        }
        sys::release_free_memory();
        Ok(Self { hooks, maps, buffers, own_sockets })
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

    fn hook<'a, T>(&'a mut self, name: &str) -> Result<&'a mut T>
    where
        &'a mut T: TryFrom<&'a mut Program, Error = ProgramError>,
    {
        self.program(&format!("{name}{}", self.form))
    }

    /// XDP needs a kernel that is too new for the legacy forms.
    fn xdp_name(&self) -> &'static str {
        if self.form.ends_with("_plain") { "reset_syn_plain" } else { "reset_syn" }
    }

    /// The verifier takes most of a start, so the programs go through it side by side.
    fn load_programs(&mut self, placement: &Placement) -> Result<()> {
        let mut wanted = Vec::new();
        if placement.cgroup.is_some() {
            let in_form = ["handshake", "connect4", "connect6", "release"];
            wanted.extend(in_form.map(|name| format!("{name}{}", self.form)));
            wanted.extend(["peer4", "peer6", "ingress", "egress"].map(String::from));
        }
        wanted.extend((!placement.interfaces.is_empty()).then(|| self.xdp_name().into()));
        thread::scope(|scope| {
            let mut loading = Vec::new();
            for (name, program) in self.object.programs_mut() {
                if wanted.iter().any(|it| it == name) {
                    loading.push(thread::Builder::new().spawn_scoped(scope, || load(program))?);
                }
            }
            loading.into_iter().try_for_each(|it| it.join().expect("a panic aborts"))
        })
    }

    /// The hooks leave any cgroup that they were on before.
    pub fn attach(&mut self, path: &Path) -> Result<()> {
        let cgroup = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        // The observers go first, so that no admitted handshake goes unseen.
        let program = self.hook::<SockOps>("handshake")?;
        let link = program.attach(&cgroup, AS_LINK).with_context(|| cannot_attach(path))?;
        let handshake = program.take_link(link)?;
        let program = self.hook::<CgroupSock>("release")?;
        let link = program.attach(&cgroup, AS_LINK).with_context(|| cannot_attach(path))?;
        let release = program.take_link(link)?;
        let by_address = [
            self.attach_by_address("peer4", path)?,
            self.attach_by_address("peer6", path)?,
            self.attach_connect("connect4", path)?,
            self.attach_connect("connect6", path)?,
        ];
        self.links = Some((handshake, release, by_address));
        self.traffic.detach();
        Ok(())
    }

    /// Whether the hooks are on some cgroup.
    pub fn is_attached(&self) -> bool {
        self.links.is_some()
    }

    /// Takes the hooks off their cgroup.
    pub fn detach(&mut self) {
        self.links = None;
        self.traffic.detach();
    }

    /// Attaches and detaches the hooks that see packets. Call it a few times a second.
    pub fn inspect(&mut self, path: &Path, wanted: Inspection) -> Result<()> {
        if !self.is_attached() {
            return Ok(());
        }
        self.traffic.follow(&mut self.object, path, wanted).with_context(|| cannot_attach(path))
    }

    /// Attaches one connect hook, until the link is dropped.
    pub(super) fn attach_connect(&mut self, name: &str, path: &Path) -> Result<CgroupSockAddrLink> {
        self.attach_by_address(&format!("{name}{}", self.form), path)
    }

    fn attach_by_address(&mut self, name: &str, path: &Path) -> Result<CgroupSockAddrLink> {
        let program = self.program::<CgroupSockAddr>(name)?;
        let link =
            program.attach(File::open(path)?, AS_LINK).with_context(|| cannot_attach(path))?;
        Ok(program.take_link(link)?)
    }

    /// Says in which mode.
    pub fn attach_xdp(&mut self, interface: &Interface) -> Result<String> {
        let Interface { name, index, modes } = interface;
        let mut failure = None;
        for &mode in *modes {
            match self.program::<Xdp>(self.xdp_name())?.attach_to_if_index(*index, mode) {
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

fn load(program: &mut Program) -> Result<()> {
    match program {
        Program::CgroupSockAddr(it) => it.load()?,
        Program::SockOps(it) => it.load()?,
        Program::CgroupSock(it) => it.load()?,
        Program::CgroupSkb(it) => it.load()?,
        Program::Xdp(it) => it.load()?,
        _ => bail!("the object has a program of an unknown type"),
    }
    Ok(())
}

fn cannot_attach(path: &Path) -> String {
    format!(
        "cannot attach to {}; if a program is attached there or above without BPF_F_ALLOW_MULTI, it admits no other \
         (`bpftool cgroup tree` lists them)",
        path.display()
    )
}

/// The log runs to thousands of lines, and the complaint is near its end.
fn end_of_verifier_log(error: anyhow::Error) -> anyhow::Error {
    let text = format!("{error:#}");
    let lines: Vec<_> = text.lines().collect();
    anyhow!("{}", lines[lines.len().saturating_sub(12)..].join("\n"))
}
