//! The agent's side of the maps.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    os::fd::AsRawFd,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use anyhow::Result;
use aya::maps::{Array, HashMap, Map, MapData, MapError, SkStorage};
use breaker_common::{
    Attempt, Caller, CallerRecord, Control, Counters, EVERYONE, Key, NAMESPACE, Program, Rule,
    Sender, Turn, Vitals, WriteCut, mode,
};
use breaker_core::{PodId, PodMode, Scope, Successes, Time};

use super::{
    preflight::Way,
    sys::{self, Plain},
};
use crate::clock;

/// Renewed every second, so a frozen agent refuses nothing after at most this long.
pub const LEASE: Duration = Duration::from_secs(4);
/// For how long a pod's own success beats the node's verdict.
const RECENT_SUCCESS: Duration = Duration::from_secs(30);
const BPF_NOEXIST: u64 = 1;

type Table<K, V> = HashMap<MapData, Plain<K>, Plain<V>>;

/// The settings that can change while the hooks run.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub discover: bool,
    pub paused: bool,
    pub notes_programs: bool,
    /// From here on, a failed handshake with an unknown address is worth a report.
    pub slow: Duration,
}

pub struct Maps {
    control: Array<MapData, Plain<Control>>,
    vitals: Array<MapData, Plain<Vitals>>,
    rules: Table<Key, Rule>,
    counters: Table<Key, Counters>,
    callers: Table<Caller, CallerRecord>,
    senders: Table<Sender, CallerRecord>,
    targets: Table<Turn, Key>,
    write_cuts: Table<u64, WriteCut>,
    programs: Table<Program, u64>,
    reached: Table<Key, u64>,
    speaks_tls: Table<Key, u64>,
    pods: HashMap<MapData, u64, u32>,
    /// The cookie of the agent's network namespace. An older kernel tells it only to the hooks,
    /// so there it is 0 until the self-check.
    pub(super) netns: u64,
    cgroup: u64,
    pods_root: u64,
    /// Of `struct sock`'s error queue and pending error, or zeros.
    error_offsets: [u64; 2],
    /// The entries in `rules`.
    pub rule_count: usize,
    /// Rules that the kernel had no room for.
    waiting: BTreeMap<(SocketAddr, Scope), Rule>,
}

fn key(address: SocketAddr, scope: Scope) -> Plain<Key> {
    let scope = match scope {
        Scope::Shared => EVERYONE,
        Scope::Pod(pod) => pod.0,
        Scope::Namespace(cookie) => cookie | NAMESPACE,
    };
    Plain(Key::new(scope, address))
}

fn turn(address: SocketAddr, scope: Scope, index: usize) -> Plain<Turn> {
    Plain(Turn { key: key(address, scope).0, index: index as u64 })
}

pub fn scope_of(key: &Key) -> Scope {
    match key.scope {
        EVERYONE => Scope::Shared,
        cookie if key.is_in_namespace() => Scope::Namespace(cookie & !NAMESPACE),
        cgroup => Scope::Pod(PodId(cgroup)),
    }
}

fn nanos(duration: Duration) -> u64 {
    (Time::default() + duration).0
}

impl Maps {
    pub(super) fn new(
        take: &mut impl FnMut(&str) -> Result<Map>,
        way: Way,
        cgroup: u64,
        per_pod: bool,
        error_offsets: Option<[u64; 2]>,
    ) -> Result<Self> {
        Ok(Self {
            control: take("CONTROL")?.try_into()?,
            vitals: take("VITALS")?.try_into()?,
            rules: take("RULES")?.try_into()?,
            counters: take("COUNTERS")?.try_into()?,
            callers: take("CALLERS")?.try_into()?,
            senders: take("SENDERS")?.try_into()?,
            targets: take("TARGETS")?.try_into()?,
            programs: take("PROGRAMS")?.try_into()?,
            reached: take("REACHED")?.try_into()?,
            speaks_tls: take("SPEAKS_TLS")?.try_into()?,
            pods: take("PODS")?.try_into()?,
            netns: if way == Way::Errno { sys::netns_cookie()? } else { 0 },
            cgroup,
            pods_root: if per_pod { cgroup } else { 0 },
            error_offsets: error_offsets.unwrap_or_default(),
            write_cuts: take("WRITE_CUTS")?.try_into()?,
            rule_count: 0,
            waiting: BTreeMap::new(),
        })
    }

    pub fn renew_lease(&mut self, settings: Settings, now: Time) -> Result<(), MapError> {
        let control = Control {
            lease_until: (now + LEASE).0,
            netns: self.netns,
            pods_root: self.pods_root,
            cgroup: self.cgroup,
            recent: nanos(RECENT_SUCCESS),
            slow: nanos(settings.slow),
            error_queue_offset: self.error_offsets[0],
            error_offset: if settings.notes_programs { self.error_offsets[1] } else { 0 },
            discover: settings.discover.into(),
            paused: settings.paused.into(),
            notes_programs: settings.notes_programs.into(),
        };
        self.control.set(0, Plain(control), 0)
    }

    /// Ending it also wipes the traces that the self-check left.
    pub(super) fn lease_for_self_check(&mut self, granted: bool) -> Result<(), MapError> {
        self.netns = self.netns.max(self.vitals().netns);
        let lease_until = if granted { (clock::now() + Duration::from_secs(60)).0 } else { 0 };
        self.control.set(
            0,
            Plain(Control { lease_until, netns: self.netns, ..Control::default() }),
            0,
        )?;
        for (caller, _) in self.callers() {
            self.callers.remove(&Plain(caller))?;
        }
        self.vitals.set(0, Plain(Vitals::default()), 0)
    }

    /// If this fails, the address has no rule, and so is let by, until [`Self::retry`] finds room.
    pub fn set_rule(
        &mut self,
        address: SocketAddr,
        scope: Scope,
        wanted: &breaker_core::Rule,
    ) -> Result<(), MapError> {
        let flag = |on: bool, flag: u32| if on { flag } else { 0 };
        let rule = Rule {
            open_until: wanted.open_until.map_or(0, |until| until.0),
            held_until: wanted.held_until.map_or(0, |until| until.0),
            new_listeners_after: wanted.new_listeners_after.map_or(0, |after| after.0),
            cut_after: nanos(wanted.cut_after),
            trial_ttl: nanos(wanted.trial_ttl),
            stale_from: wanted.stale_from.map_or(0, |from| from.0),
            steer_to: wanted.steer_to.map_or(Key::NONE, |to| Key::new(EVERYONE, to)),
            targets: wanted.targets as u64,
            generation: wanted.generation,
            flags: flag(wanted.enabled, Rule::ENFORCE)
                | flag(wanted.exempt, Rule::EXEMPT)
                | flag(wanted.forced, Rule::FORCED)
                | flag(wanted.is_held_for_path, Rule::HELD_FOR_PATH),
        };
        self.write(address, scope, rule)
    }

    fn write(&mut self, address: SocketAddr, scope: Scope, rule: Rule) -> Result<(), MapError> {
        self.waiting.remove(&(address, scope));
        let key = key(address, scope);
        if self.counters.insert(key, Plain(Counters::default()), BPF_NOEXIST).is_ok() {
            self.rule_count += 1;
        }
        self.rules.insert(key, Plain(rule), 0).inspect_err(|_| {
            self.remove_rule(address, scope);
            self.waiting.insert((address, scope), rule);
        })
    }

    /// Lists the backends that a rule sends connects to. A connect whose turn has no entry goes where
    /// it asked to.
    pub fn set_targets(
        &mut self,
        address: SocketAddr,
        scope: Scope,
        targets: &[SocketAddr],
    ) -> Result<(), MapError> {
        targets.iter().enumerate().try_for_each(|(index, &target)| {
            self.targets.insert(turn(address, scope, index), key(target, Scope::Shared), 0)
        })
    }

    /// Call it once the rule counts no more than `kept` targets.
    pub fn trim_targets(&mut self, address: SocketAddr, scope: Scope, kept: usize) {
        let mut index = kept;
        while self.targets.remove(&turn(address, scope, index)).is_ok() {
            index += 1;
        }
    }

    /// Tells the hooks when to end a stalled write, or with `None` that they are not to.
    pub fn set_write_cut(
        &mut self,
        id: u64,
        wanted: Option<breaker_core::WriteCut>,
    ) -> Result<(), MapError> {
        let Some(wanted) = wanted else {
            // It is not there if the map was full.
            _ = self.write_cuts.remove(&Plain(id));
            return Ok(());
        };
        let cut = WriteCut {
            deadline: wanted.deadline.0,
            may_add: wanted.adds_retransmission.into(),
            may_delay: wanted.delays_retransmission.into(),
        };
        self.write_cuts.insert(Plain(id), Plain(cut), 0)
    }

    /// When each address that has no counters was last reached, as far as the hooks remember.
    pub fn reached(&self) -> impl Iterator<Item = (SocketAddr, Time)> {
        let entries = self.reached.iter().take(breaker_common::MAX_REACHED).flatten();
        entries.map(|(key, at)| (key.0.address(), Time(at.0)))
    }

    /// Writes the waiting rules, as far as there is room now.
    pub fn retry(&mut self) {
        while let Some(((address, scope), rule)) = self.waiting.pop_first()
            && self.write(address, scope, rule).is_ok()
        {}
    }

    /// The rules that the kernel has had no room for.
    pub fn unwritten(&self) -> impl Iterator<Item = (SocketAddr, Scope)> {
        self.waiting.keys().copied()
    }

    /// The guarded cgroup has a new id. It reaches the hooks with the next lease.
    pub fn move_pods_root(&mut self, cgroup: u64) {
        if self.pods_root != 0 {
            self.pods_root = cgroup;
        }
    }

    pub fn remove_rule(&mut self, address: SocketAddr, scope: Scope) {
        self.waiting.remove(&(address, scope));
        let key = key(address, scope);
        // It is not there if the map was full.
        _ = self.rules.remove(&key);
        self.rule_count -= usize::from(self.counters.remove(&key).is_ok());
    }

    pub fn counters(&self, address: SocketAddr, scope: Scope) -> Counters {
        self.counters.get(&key(address, scope), 0).map_or(Counters::default(), |found| found.0)
    }

    pub fn successes(&self, address: SocketAddr, scope: Scope) -> Successes {
        let own = self.counters(address, scope);
        let shared =
            if scope == Scope::Shared { own } else { self.counters(address, Scope::Shared) };
        let reached = self.reached.get(&key(address, scope), 0).map_or(0, |found| found.0);
        Successes {
            total: own.successes,
            latest: Time(own.last_success.max(reached)),
            latest_shared: Time(shared.last_success),
        }
    }

    /// Whether the last connection to the address began with a ClientHello, if the hook saw one begin.
    pub fn speaks_tls(&self, address: SocketAddr) -> Option<bool> {
        self.speaks_tls.get(&key(address, Scope::Shared), 0).ok().map(|found| found.0 != 0)
    }

    pub fn vitals(&self) -> Vitals {
        self.vitals.get(&0, 0).map_or(Vitals::default(), |found| found.0)
    }

    /// The processes that were refused, steered or freed most recently.
    pub fn callers(&self) -> Vec<(Caller, CallerRecord)> {
        // Iteration starts over when its key is evicted, so under churn it needs a bound.
        let entries = self.callers.iter().take(breaker_common::MAX_CALLERS).flatten();
        entries.map(|(caller, record)| (caller.0, record.0)).collect()
    }

    /// The hosts whose SYNs XDP has reset most recently.
    pub fn senders(&self) -> Vec<(Sender, CallerRecord)> {
        let entries = self.senders.iter().take(breaker_common::MAX_CALLERS).flatten();
        entries.map(|(sender, record)| (sender.0, record.0)).collect()
    }

    /// Who has dialled what, each with the id of its last process.
    pub fn programs(&self) -> Vec<(Program, u64)> {
        let entries = self.programs.iter().take(breaker_common::MAX_PROGRAMS).flatten();
        entries.map(|(program, pid)| (program.0, pid.0)).collect()
    }

    /// `None` if the pod is no longer enrolled.
    pub fn set_pod(&mut self, pod: PodId, wanted: Option<PodMode>) -> Result<(), MapError> {
        match wanted {
            Some(PodMode::Inherit) => self.pods.insert(pod.0, mode::INHERIT, 0),
            Some(PodMode::Observe) => self.pods.insert(pod.0, mode::OBSERVE, 0),
            Some(PodMode::Enforce) => self.pods.insert(pod.0, mode::ENFORCE, 0),
            None => self.pods.remove(&pod.0),
        }
    }
}

/// Marks the agent's own sockets, which the hooks neither refuse nor observe.
///
/// The mark lives in the socket's own storage, so unlike a map of cookies it needs no clean-up
/// and cannot fill.
pub struct OwnSockets(Mutex<SkStorage<MapData, Plain<Attempt>>>);

impl OwnSockets {
    pub(super) fn new(map: Map) -> Result<Self> {
        Ok(Self(Mutex::new(map.try_into()?)))
    }

    /// Call it before `connect()`.
    pub fn mark(&self, socket: &impl AsRawFd) -> Result<(), MapError> {
        let own = Plain(Attempt { flags: Attempt::AGENTS, ..Attempt::default() });
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(socket, own, 0)
    }
}
