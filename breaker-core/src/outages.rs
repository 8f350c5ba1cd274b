//! The one record of each outage, from its first failure to its end.
//!
//! A circuit knows only its latest cause, which is usually a failed trial. It starts afresh when an
//! operator forces it, and a discovered one is forgotten when it has been idle. So every view that
//! tells when or why trouble began reads this.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use crate::{Cause, Fault, Tables, Target, Time};

/// A job that scans a network fails at more addresses than anybody would read about.
const MAX_FOR_JOB: usize = 1_024;
/// Otherwise there is room for as many as can be down at once.
const MAX_OUTAGES: usize = 32_768;
/// Failures that open no circuit, and are further apart than this, belong to different outages.
pub(crate) const APART: Duration = Duration::from_secs(60);
/// A target's earlier outages are remembered for a timeline: so many, for so long.
const EARLIER: (usize, Duration) = (32, Duration::from_secs(900));

/// The latest outage of each endpoint and address. Snapshots share it until it changes.
#[derive(Clone, Debug, Default)]
pub struct Outages {
    all: Arc<BTreeMap<Target, Arc<Outage>>>,
    /// One that has ended is kept, and a later failure adds to it, as a job's report wants.
    keeps_ended: bool,
    is_incomplete: bool,
    /// When those that had ended were last cleared away to make room.
    swept: Time,
}

/// The trouble of one endpoint or address.
#[derive(Clone, Debug, Default)]
pub struct Outage {
    /// When it began: with the first failure, or when its callers were first turned away.
    pub first: Time,
    pub last: Time,
    pub failures: u64,
    /// The first failure and the latest.
    pub faults: Option<(Fault, Fault)>,
    /// When and why a circuit first opened.
    pub opened: Option<(Time, Cause)>,
    /// When the circuit closed, unless anything has failed since.
    pub recovered: Option<Time>,
    /// What was looked up to get the address.
    pub name: Option<String>,
    /// While a circuit is not Closed: the first of the failures that opened it.
    down_since: Option<Time>,
    /// From when to when it was down before, the oldest first.
    earlier: Vec<(Time, Time)>,
}

impl Outage {
    /// From when to when it was down in the last quarter of an hour, not counting the present.
    pub fn earlier(&self, now: Time) -> impl Iterator<Item = (Time, Time)> {
        self.earlier.iter().copied().filter(move |&(_, end)| now.since(end) <= EARLIER.1)
    }

    /// If outages of the last quarter of an hour may have been forgotten, from when on none was.
    pub fn known_since(&self) -> Option<Time> {
        self.earlier.first().filter(|_| self.earlier.len() == EARLIER.0).map(|&(began, _)| began)
    }

    fn has_ended(&self, now: Time) -> bool {
        self.down_since.is_none() && (self.recovered.is_some() || now.since(self.last) > APART)
    }
}

impl Outages {
    /// The latest outage of a target, which may have ended.
    pub fn get(&self, target: Target) -> Option<&Outage> {
        self.all.get(&target).map(Arc::as_ref)
    }

    /// Every outage that is kept.
    pub fn iter(&self) -> impl Iterator<Item = (Target, &Outage)> {
        self.all.iter().map(|(&target, outage)| (target, &**outage))
    }

    /// Whether there have been more than are kept.
    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    /// When the target's outage began, if it is down now.
    pub(crate) fn running(&self, target: Target) -> Option<Time> {
        self.get(target)?.down_since
    }

    /// Chooses whether a later failure adds to an outage that has ended, or begins another.
    pub(crate) fn keep_ended(&mut self, keeps_ended: bool) {
        self.keeps_ended = keeps_ended;
    }

    /// Counts a failure. `name` is what was looked up to get the address.
    pub(crate) fn on_failure(
        &mut self,
        target: Target,
        fault: Fault,
        name: Option<&str>,
        now: Time,
    ) {
        if let Some(outage) = self.begin(target, name, now) {
            let first = outage.faults.take().map_or_else(|| fault.clone(), |(first, _)| first);
            outage.faults = Some((first, fault));
            (outage.failures, outage.last, outage.recovered) = (outage.failures + 1, now, None);
        }
    }

    /// The target's running outage, which begins now if there is none. `None` if there is no room.
    pub(crate) fn begin(
        &mut self,
        target: Target,
        name: Option<&str>,
        now: Time,
    ) -> Option<&mut Outage> {
        let (all, keeps_ended) = (Arc::make_mut(&mut self.all), self.keeps_ended);
        let is_kept = |outage: &Outage| keeps_ended || !outage.has_ended(now);
        if all.len() >= MAX_FOR_JOB && now.since(self.swept) >= Duration::from_secs(1) {
            let has_room = all.len() < MAX_OUTAGES;
            all.retain(|_, old| is_kept(old) || (has_room && old.earlier(now).next().is_some()));
            self.swept = now;
        }
        let most = if keeps_ended { MAX_FOR_JOB } else { MAX_OUTAGES };
        if all.len() >= most && !all.contains_key(&target) {
            self.is_incomplete = true;
            return None;
        }
        let fresh = |earlier| Outage { first: now, last: now, earlier, ..Outage::default() };
        let outage = Arc::make_mut(all.entry(target).or_insert_with(|| fresh(Vec::new()).into()));
        if !is_kept(outage) {
            *outage = fresh(outage.earlier(now).collect());
        }
        outage.name = outage.name.take().or(name.map(String::from));
        Some(outage)
    }

    /// The target is no longer down: it has `recovered`, or else is no longer watched.
    pub(crate) fn on_ended(&mut self, target: Target, recovered: bool, now: Time) {
        if self.running(target).is_some()
            && let Some(outage) = Arc::make_mut(&mut self.all).get_mut(&target).map(Arc::make_mut)
        {
            outage.earlier.drain(..outage.earlier.len().saturating_sub(EARLIER.0 - 1));
            outage.earlier.extend(outage.down_since.take().map(|began| (began, now)));
            outage.recovered = (recovered || !self.keeps_ended).then_some(now);
        }
    }
}

/// Takes in that a circuit of the target has opened, for this cause. Says whether that is the
/// beginning of an outage, and not a failed trial within one.
pub(crate) fn on_opened(tables: &mut Tables, target: Target, cause: &Cause, now: Time) -> bool {
    let Tables { outages, names, addresses, upstreams, .. } = tables;
    let (name, circuits, inherited): (_, Vec<_>, _) = match target {
        Target::Address(at) => {
            let scopes = addresses.get(at).into_iter().flat_map(|address| address.scopes());
            (names.of(at.ip()).next(), scopes.map(|(_, health)| health.circuit()).collect(), None)
        }
        Target::Endpoint(id) => {
            let endpoint = upstreams.endpoint(id).into_iter();
            let addresses = endpoint.clone().flat_map(|endpoint| &endpoint.addresses);
            // An endpoint is down from when the last of its addresses is.
            let since = addresses.filter_map(|&at| outages.running(Target::Address(at))).max();
            (None, endpoint.map(|endpoint| &endpoint.circuit).collect(), since)
        }
    };
    let Some(outage) = outages.begin(target, name, now) else { return false };
    outage.opened.get_or_insert_with(|| (now, cause.clone()));
    (outage.last, outage.recovered) = (now, None);
    if outage.down_since.is_some() {
        return false;
    }
    let runs = circuits.into_iter().filter_map(|circuit| circuit.began());
    outage.down_since = Some(runs.chain(inherited).min().unwrap_or(now));
    true
}

/// Ends the outages of the endpoints that have left the layout.
pub(crate) fn on_configured(tables: &mut Tables, now: Time) {
    let all = tables.outages.iter().map(|(target, _)| target);
    let gone = all.filter(
        |&target| matches!(target, Target::Endpoint(id) if tables.endpoint_circuit(id).is_none()),
    );
    for target in gone.collect::<Vec<_>>() {
        tables.outages.on_ended(target, false, now);
    }
}

/// When the outage began in which an address is stopped, be it its own or that of an endpoint.
pub(crate) fn address_down_since(tables: &Tables, at: SocketAddr) -> Option<Time> {
    let targets = tables.endpoints_at(at).map(Target::Endpoint).chain([Target::Address(at)]);
    targets.filter_map(|target| tables.outages.running(target)).min()
}
