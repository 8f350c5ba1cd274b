//! The types that cross the kernel boundary, and the only byte-order conversions.
//!
//! Every time is nanoseconds of `CLOCK_MONOTONIC`, which both sides can read. The eBPF object is
//! embedded in the agent that reads it, so these layouts are free to change between releases.
#![no_std]

mod key;

use bytemuck::{Pod, Zeroable};
pub use key::{EVERYONE, Key, NAMESPACE};

/// The id, which is the inode number, of the cgroup hierarchy's real root.
pub const ROOT_CGROUP: u64 = 1;
/// Entries in the `RULES` and `COUNTERS` maps: addresses, and the circuits of pods and namespaces.
pub const MAX_RULES: usize = 32_768;
/// Entries in the `CALLERS` and `SENDERS` maps, which forget the least recent first.
pub const MAX_CALLERS: usize = 1_024;
/// Pairs of an address and a program that has dialled it, which a job's report names.
pub const MAX_PROGRAMS: usize = 4_096;
/// Pods that can be enrolled at once. Kubernetes' own default is 110 on a node.
pub const MAX_PODS: usize = 4_096;
/// Backends that connects can be steered to, summed over all pods and Services.
pub const MAX_TARGETS: usize = 8_192;
/// Pairs of a scope and an address whose last success is remembered, on a node.
pub const MAX_REACHED: usize = 16_384;
/// Addresses of which it is remembered whether their clients speak TLS.
pub const MAX_PROTOCOLS: usize = 1_024;
/// Loopbacks that can be remembered as not answering, on a kernel that refuses by a rewrite.
pub const MAX_LOOPBACKS: usize = 1_024;

/// Stalled writes whose cut can be planned at a time.
pub const MAX_WRITE_CUTS: usize = 16_384;

/// Settings for all hooks. Only the agent writes them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Control {
    /// Past this time the hooks do nothing, so a frozen agent refuses nothing.
    pub lease_until: u64,
    /// The cookie of the agent's network namespace. Unless it is 0, others have circuits of their own.
    pub netns: u64,
    /// The id of the cgroup that holds the node's pods, or 0 if pods are not told apart.
    pub pods_root: u64,
    /// The id of the guarded cgroup, as it was when the agent started.
    pub cgroup: u64,
    /// For how long a pod's own success beats the node's verdict.
    pub recent: u64,
    /// A handshake with an address that has no rule is reported only if it took this long.
    pub slow: u64,
    /// Where `struct sock` keeps the length of its error queue, or 0 if that is not known.
    pub error_queue_offset: u64,
    /// Where it keeps its pending error, or 0 if that is not known or not wanted.
    pub error_offset: u64,
    /// Not 0: addresses without a rule are observed too.
    pub discover: u32,
    /// Not 0: count what would be refused, and let it by.
    pub paused: u32,
    /// Not 0: note which program dials each address, and report every failure, for a job's report.
    pub notes_programs: u64,
}

/// What the hooks note about themselves.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Vitals {
    /// Events that did not fit into the ring buffer.
    pub lost_events: u64,
    /// Not 0 once a guarded process has dialled anything by TCP.
    pub saw_connect: u64,
    /// DNS answers that did not fit into their ring buffer.
    pub lost_dns_answers: u64,
    /// The cookie of the network namespace that the self-check dialled from, in the legacy form.
    pub netns: u64,
    /// The cgroup of the last caller that the agent was told of.
    pub told_cgroup: u64,
    /// How many new callers have been noted since `noting_since`.
    pub callers_noted: u64,
    pub noting_since: u64,
}

/// What tells the agent whether the egress hook is worth its cost. Each CPU has its own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Traffic {
    /// The packets that the hook has seen.
    pub packets: u64,
    /// Until then, a stalled connection may need the hook to put a retransmission off.
    pub hold_wanted_until: u64,
}

/// A UDP message between a guarded socket and port 53.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct DnsMessage {
    pub length: u64,
    pub message: [[u8; 512]; 4],
}

impl DnsMessage {
    /// Resolvers ask for at most 1,232 bytes, and turn to TCP for more.
    pub const CAPACITY: usize = 2_048;
}

/// What to do about one [`Key`]. Only the agent writes it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Rule {
    /// 0 while the circuit is Closed. Before this time it is Open, and after it HalfOpen.
    pub open_until: u64,
    /// Refuse until this time on behalf of the endpoints. No trial follows: that is the proxy's.
    pub held_until: u64,
    /// Not 0: a listener on this host that is first seen after this time is let through.
    pub new_listeners_after: u64,
    /// A waiting handshake is not cut before it has waited this long.
    pub cut_after: u64,
    /// For how long a trial that never reports keeps the slot.
    pub trial_ttl: u64,
    /// Not 0: from this time on, every caller is let by as a trial.
    pub stale_from: u64,
    /// Unless its port is 0, connects go there instead.
    pub steer_to: Key,
    /// Not 0: connects go in turn to so many backends, which are listed by [`Turn`].
    pub targets: u64,
    pub generation: u32,
    pub flags: u32,
}

impl Rule {
    /// Refuse for real. Without it a refusal is only counted.
    pub const ENFORCE: u32 = 1;
    /// Never refuse, and do not count a refusal either.
    pub const EXEMPT: u32 = 1 << 1;
    /// An operator opened it, which beats any caller's own experience.
    pub const FORCED: u32 = 1 << 2;
    /// It is not in the map, and only stands in for a missing rule.
    pub const STAND_IN: u32 = 1 << 3;
    /// `held_until` rests on the agent's own failure to connect, and so only binds those on its path.
    pub const HELD_FOR_PATH: u32 = 1 << 4;

    #[inline(always)]
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub fn is_open(&self, now: u64) -> bool {
        now < self.open_until || now < self.held_until
    }

    /// Open or HalfOpen.
    #[inline(always)]
    pub fn is_tripped(&self, now: u64) -> bool {
        self.open_until != 0 || now < self.held_until
    }
}

/// When to end one connection whose writes are not acknowledged. Only the agent writes it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct WriteCut {
    /// Its first retransmission from then on is its last chance.
    pub deadline: u64,
    /// Not 0: the agent can reach the socket, and takes back a timeout that a hook has set.
    pub may_add: u64,
    /// Not 0: the retransmission before the deadline may be put off until then.
    pub may_delay: u64,
}

/// The key of one backend, among those that a pod's connects to a Service go to.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Turn {
    pub key: Key,
    pub index: u64,
}

/// The values of the `PODS` map. They say whether a pod's connections may be touched.
pub mod mode {
    /// As each rule says.
    pub const INHERIT: u32 = 0;
    pub const OBSERVE: u32 = 1;
    pub const ENFORCE: u32 = 2;
}

/// What happened under one [`Rule`]. The agent creates it, and after that only the hooks write it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Counters {
    pub successes: u64,
    pub last_success: u64,
    /// The trial slot: when it was claimed, or 0.
    pub trial_since: u64,
    pub refused: u64,
    pub would_refuse: u64,

    pub xdp_reset: u64,
    pub xdp_would_reset: u64,
    /// Connects that were sent to another address. In a pod's scope, it tells whose [`Turn`] it is.
    pub steered: u64,
    /// Waiting handshakes and stalled connections that were cut.
    pub freed: u64,
    /// When a connection that the server had answered last began to close.
    pub last_answer: u64,
}

/// One `connect()`, kept until its handshake ends.
///
/// It holds the key that the client asked for, since a later hook (Cilium's) may rewrite the
/// address that the socket really dials.
///
/// Every field is a whole word. Without `CAP_PERFMON`, Linux 6.1 rejects a second narrower write to
/// one place on the stack: "attempt to corrupt spilled pointer on stack".
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Attempt {
    /// Its scope is the caller's.
    pub key: Key,
    pub started: u64,
    /// The socket's cookie, once the agent has been told that the handshake is pending.
    pub id: u64,
    /// The generation of the circuit of the caller's scope when it began.
    pub generation: u64,
    /// For a stall: the segments that were sent before it in the upper half, and resent in the lower.
    pub segments: u64,
    pub flags: u64,
    /// The `TCP_USER_TIMEOUT` that the socket's owner has set, once that matters.
    pub user_timeout: u64,
    /// Who dialled. The hook that cuts a handshake runs in no process, and could not tell.
    pub process: Process,
}

impl Attempt {
    /// The agent's own socket: neither refused nor observed.
    pub const AGENTS: u64 = 1;
    /// Admitted, and not yet ended.
    pub const LIVE: u64 = 1 << 1;
    /// Its SYN went out.
    pub const SENT: u64 = 1 << 2;
    /// The address had a rule. Without one it is only being discovered.
    pub const KNOWN: u64 = 1 << 3;
    /// It is a trial of its scope's circuit.
    pub const TRIAL: u64 = 1 << 4;
    /// The agent wants to hear how it ends, even if it succeeds.
    pub const REPORT: u64 = 1 << 6;
    /// It would have been refused, had enforcement been on. Its outcome feeds no circuit.
    pub const OBSERVE_ONLY: u64 = 1 << 7;
    /// A hook cut it short because its address tripped.
    pub const CUT: u64 = 1 << 8;
    /// It is being refused by a rewrite. Its key is that of [`Key::loopback_beside`].
    pub const REWRITTEN: u64 = 1 << 9;

    #[inline(always)]
    pub fn has(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }
}

/// One record of the ring buffer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Event {
    pub attempt: Attempt,
    pub at: u64,
    /// [`Counters::successes`] of the attempt's key, so that the agent knows what came between
    /// two failures without being woken for it.
    pub successes: u64,
    pub last_success: u64,
    /// The last success in everyone's scope, which takes in every pod's.
    pub last_shared_success: u64,
    pub kind: u64,
}

impl Event {
    /// Still waiting: a trial has begun, or a SYN was sent again.
    pub const PENDING: u64 = 0;
    pub const ESTABLISHED: u64 = 1;
    pub const RESET: u64 = 2;
    pub const ICMP_ERROR: u64 = 3;
    pub const TIMED_OUT: u64 = 4;
    /// The client closed, shut down or disconnected its socket.
    pub const ABANDONED: u64 = 5;
    /// It ended for a reason that says nothing about the peer.
    pub const VOID: u64 = 6;
    /// A process was refused. Only some are reported, and all are counted in `CALLERS`.
    pub const REFUSED: u64 = 7;
    /// An established connection has had nothing acknowledged since [`Attempt::started`].
    pub const STALLED: u64 = 8;
    pub const STALL_ENDED: u64 = 9;
    /// As [`Self::REFUSED`], for a connect that was sent elsewhere.
    pub const STEERED: u64 = 10;
    /// A hook has set a stalled socket's `TCP_USER_TIMEOUT` only to shorten its timer.
    pub const TIMER_SET: u64 = 11;
    /// A stalled connection has ended as its [`WriteCut`] asked.
    pub const STALL_CUT: u64 = 12;
    /// The peer has reset an established connection.
    pub const CONNECTION_RESET: u64 = 13;
    /// A stalled connection has closed with its data still not acknowledged.
    pub const STALL_CLOSED: u64 = 14;
}

/// A process, as the host numbers it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Process {
    /// 0 if it is not known.
    pub pid: u64,
    pub user: u64,
    pub cgroup: u64,
    /// Its name's bytes, or zeros where the kernel does not tell.
    pub command: [u64; 2],
}

/// A process whose connection to an address was refused, steered or freed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Caller {
    pub key: Key,
    pub pid: u64,
}

/// A host whose SYN to an address was reset by XDP.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Sender {
    pub key: Key,
    /// Its port is 0.
    pub source: Key,
}

/// What was done to one [`Caller`] or [`Sender`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct CallerRecord {
    pub refused: u64,
    pub steered: u64,
    pub freed: u64,
    pub last: u64,
    /// When it was last taken for news.
    pub told: u64,
    pub process: Process,
}

/// A program that has dialled an address.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Program {
    pub key: Key,
    pub command: [u8; 16],
}
