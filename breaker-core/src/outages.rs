//! The one record of each outage, from its first failure to its end.
//!
//! A circuit knows only its latest cause, which is usually a failed trial, and a discovered one is
//! forgotten when it has been idle. So every view that tells when or why trouble began reads this.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{Cause, Fault, State, Target, Time};

/// A job that scans a network fails at more addresses than anybody would read about.
const MAX_OUTAGES: usize = 1_024;
/// Failures that open no circuit, and are further apart than this, belong to different outages.
const APART: Duration = Duration::from_secs(60);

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
}

impl Outage {
    fn has_ended(&self, now: Time) -> bool {
        self.recovered.is_some() || (self.opened.is_none() && now.since(self.last) > APART)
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

    /// Takes in that a circuit of the target has opened, or that the last of them has closed.
    pub(crate) fn on_transition(
        &mut self,
        target: Target,
        (state, cause): (State, &Cause),
        name: Option<&str>,
        now: Time,
    ) {
        if state == State::Open
            && let Some(outage) = self.begin(target, name, now)
        {
            outage.opened.get_or_insert_with(|| (now, cause.clone()));
            (outage.last, outage.recovered) = (now, None);
        } else if state == State::Closed
            && let Some(outage) = Arc::make_mut(&mut self.all).get_mut(&target)
        {
            Arc::make_mut(outage).recovered.get_or_insert(now);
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
        if all.len() >= MAX_OUTAGES && now.since(self.swept) >= Duration::from_secs(1) {
            all.retain(|_, outage| is_kept(outage));
            self.swept = now;
        }
        if all.len() >= MAX_OUTAGES && !all.contains_key(&target) {
            self.is_incomplete = true;
            return None;
        }
        let fresh = || Outage { first: now, last: now, ..Outage::default() };
        let outage = Arc::make_mut(all.entry(target).or_insert_with(|| fresh().into()));
        if !is_kept(outage) {
            *outage = fresh();
        }
        outage.name = outage.name.take().or(name.map(String::from));
        Some(outage)
    }
}
