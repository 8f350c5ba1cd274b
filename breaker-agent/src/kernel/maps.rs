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
    Attempt, Caller, CallerRecord, Control, Counters, EVERYONE, Key, Rule, Vitals,
};
use breaker_core::{Gate, PodId, Successes, Time};

use super::sys::{self, Plain};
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
    /// From here on, a failed handshake with an unknown address is worth a report.
    pub slow: Duration,
}

pub struct Maps {
    control: Array<MapData, Plain<Control>>,
    vitals: Array<MapData, Plain<Vitals>>,
    rules: Table<Key, Rule>,
    counters: Table<Key, Counters>,
    callers: Table<Caller, CallerRecord>,
    pods: HashMap<MapData, u64, u32>,
    netns: u64,
    pods_root: u64,
    /// The entries in `rules`.
    pub rule_count: usize,
    /// Rules that the kernel had no room for.
    waiting: BTreeMap<(SocketAddr, Option<PodId>), Rule>,
}

fn key(address: SocketAddr, pod: Option<PodId>) -> Plain<Key> {
    Plain(Key::new(pod.map_or(EVERYONE, |pod| pod.0), address))
}

fn nanos(duration: Duration) -> u64 {
    (Time::default() + duration).0
}

impl Maps {
    pub(super) fn new(
        take: &mut impl FnMut(&str) -> Result<Map>,
        pods_root: Option<u64>,
    ) -> Result<Self> {
        Ok(Self {
            control: take("CONTROL")?.try_into()?,
            vitals: take("VITALS")?.try_into()?,
            rules: take("RULES")?.try_into()?,
            counters: take("COUNTERS")?.try_into()?,
            callers: take("CALLERS")?.try_into()?,
            pods: take("PODS")?.try_into()?,
            netns: sys::netns_cookie()?,
            pods_root: pods_root.unwrap_or(0),
            rule_count: 0,
            waiting: BTreeMap::new(),
        })
    }

    pub fn renew_lease(&mut self, settings: Settings, now: Time) -> Result<(), MapError> {
        let control = Control {
            lease_until: (now + LEASE).0,
            netns: self.netns,
            pods_root: self.pods_root,
            recent: nanos(RECENT_SUCCESS),
            slow: nanos(settings.slow),
            discover: settings.discover.into(),
            paused: settings.paused.into(),
        };
        self.control.set(0, Plain(control), 0)
    }

    /// Ending it also wipes the traces that the self-check left.
    pub(super) fn lease_for_self_check(&mut self, granted: bool) -> Result<(), MapError> {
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
    pub fn set_gate(
        &mut self,
        address: SocketAddr,
        pod: Option<PodId>,
        gate: &Gate,
    ) -> Result<(), MapError> {
        let flag = |on: bool, flag: u32| if on { flag } else { 0 };
        let rule = Rule {
            open_until: gate.open_until.map_or(0, |until| until.0),
            held_until: gate.held_until.map_or(0, |until| until.0),
            trial_ttl: nanos(gate.trial_ttl),
            generation: gate.generation,
            flags: flag(gate.enabled, Rule::ENFORCE)
                | flag(gate.exempt, Rule::EXEMPT)
                | flag(gate.forced, Rule::FORCED),
        };
        self.write(address, pod, rule)
    }

    fn write(
        &mut self,
        address: SocketAddr,
        pod: Option<PodId>,
        rule: Rule,
    ) -> Result<(), MapError> {
        self.waiting.remove(&(address, pod));
        let key = key(address, pod);
        if self.counters.insert(key, Plain(Counters::default()), BPF_NOEXIST).is_ok() {
            self.rule_count += 1;
        }
        self.rules.insert(key, Plain(rule), 0).inspect_err(|_| {
            self.remove_gate(address, pod);
            self.waiting.insert((address, pod), rule);
        })
    }

    /// Writes the waiting rules, as far as there is room now.
    pub fn retry(&mut self) {
        while let Some(((address, pod), rule)) = self.waiting.pop_first()
            && self.write(address, pod, rule).is_ok()
        {}
    }

    pub fn lacks_rule(&self, address: SocketAddr, pod: Option<PodId>) -> bool {
        self.waiting.contains_key(&(address, pod))
    }

    pub fn remove_gate(&mut self, address: SocketAddr, pod: Option<PodId>) {
        self.waiting.remove(&(address, pod));
        let key = key(address, pod);
        // It is not there if the map was full.
        _ = self.rules.remove(&key);
        self.rule_count -= usize::from(self.counters.remove(&key).is_ok());
    }

    pub fn counters(&self, address: SocketAddr, pod: Option<PodId>) -> Counters {
        self.counters.get(&key(address, pod), 0).map_or(Counters::default(), |found| found.0)
    }

    pub fn successes(&self, address: SocketAddr, pod: Option<PodId>) -> Successes {
        let own = self.counters(address, pod);
        let shared = if pod.is_some() { self.counters(address, None) } else { own };
        Successes {
            total: own.successes,
            latest: Time(own.last_success),
            latest_of_any_pod: Time(shared.last_success),
        }
    }

    pub fn vitals(&self) -> Vitals {
        self.vitals.get(&0, 0).map_or(Vitals::default(), |found| found.0)
    }

    /// The processes that were refused most recently.
    pub fn callers(&self) -> Vec<(Caller, CallerRecord)> {
        // Iteration starts over when its key is evicted, so under churn it needs a bound.
        let entries = self.callers.iter().take(breaker_common::MAX_CALLERS).flatten();
        entries.map(|(caller, record)| (caller.0, record.0)).collect()
    }

    pub fn set_enrolled(&mut self, pod: PodId, enrolled: bool) -> Result<(), MapError> {
        if enrolled { self.pods.insert(pod.0, 1, 0) } else { self.pods.remove(&pod.0) }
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
        let own = Plain(Attempt { flags: Attempt::OWN, ..Attempt::default() });
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(socket, own, 0)
    }
}
