//! The table of the names that guarded programs have looked up, by the addresses that they got.
//!
//! A name outlives its TTL here, since connections do. The table is bounded instead. What a name
//! in the config means must not lapse with it, so those addresses are pinned apart from the rest.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use crate::{NamePattern, Time, timers::Timers};

/// For each pattern. One that matches more addresses than this covers every address from then on.
const MAX_PINNED: usize = 65_536;
/// Names whose last look-up has not succeeded. Past this, further ones are not noted.
const MAX_FAILING: usize = 256;
/// A query that is younger may simply not have been answered yet.
const ANSWER_TIME: Duration = Duration::from_secs(1);
/// Past this, the address that has not been in an answer for longest is forgotten.
const MAX_ADDRESSES: usize = 4_096;
/// One address of a CDN has any number of names.
const MAX_NAMES: usize = 8;
/// Of one answer.
const MAX_ANSWER: usize = 16;
/// An older answer may list addresses that are somebody else's by now, so nothing is steered by it.
const FRESH: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default)]
pub(crate) struct Names {
    by_address: HashMap<IpAddr, Known>,
    by_age: Timers<IpAddr, Time>,
    /// Each name in the config, with every address that an answer has given for it.
    pinned: Vec<(NamePattern, Arc<HashSet<IpAddr>>)>,
    failing: BTreeMap<String, FailingLookup>,
}

/// Why a look-up gave no address, though the name may exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupProblem {
    NoAnswer,
    ServerFailure,
}

#[derive(Clone, Debug)]
struct FailingLookup {
    problem: LookupProblem,
    queries: u64,
    since: Time,
}

#[derive(Clone, Debug, Default)]
struct Known {
    /// The latest comes last.
    answers: Vec<DnsAnswer>,
    /// It has had more names than are kept.
    crowded: bool,
}

#[derive(Clone, Debug)]
struct DnsAnswer {
    name: Arc<str>,
    addresses: Arc<[IpAddr]>,
    at: Time,
}

impl Names {
    /// Pins the addresses of exactly these names from now on, those that are known already included.
    pub fn pin<'a>(&mut self, patterns: impl Iterator<Item = &'a NamePattern>) {
        let before = std::mem::take(&mut self.pinned);
        for pattern in patterns {
            let kept = before.iter().find(|(old, _)| old.name == pattern.name);
            let addresses = kept.map(|(_, addresses)| addresses.clone()).unwrap_or_else(|| {
                let known = self.by_address.keys().copied();
                Arc::new(
                    known.filter(|&ip| self.of(ip).any(|name| pattern.matches(name))).collect(),
                )
            });
            self.pinned.push((pattern.clone(), addresses));
        }
    }

    /// Whether a pinned name has ever resolved to the address.
    pub fn is_pinned_to(&self, pattern: &NamePattern, at: SocketAddr) -> bool {
        pattern.port.is_none_or(|port| port == at.port())
            && self.pinned.iter().any(|(own, addresses)| {
                own == pattern && (addresses.contains(&at.ip()) || addresses.len() >= MAX_PINNED)
            })
    }

    /// A guarded program has sent a query.
    pub fn on_query(&mut self, name: String, now: Time) {
        if self.failing.len() < MAX_FAILING || self.failing.contains_key(&name) {
            let first = FailingLookup { problem: LookupProblem::NoAnswer, queries: 0, since: now };
            self.failing.entry(name).or_insert(first).queries += 1;
        }
    }

    /// The resolver has answered that it cannot say.
    pub fn on_server_failure(&mut self, name: String, now: Time) {
        if !self.failing.contains_key(&name) {
            self.on_query(name.clone(), now);
        }
        if let Some(lookup) = self.failing.get_mut(&name) {
            lookup.problem = LookupProblem::ServerFailure;
        }
    }

    /// The names whose latest look-ups have failed, each with the number of queries.
    pub fn failing(&self, now: Time) -> impl Iterator<Item = (&str, LookupProblem, u64)> {
        let failed = self.failing.iter().filter(move |(_, lookup)| {
            lookup.problem == LookupProblem::ServerFailure || now.since(lookup.since) >= ANSWER_TIME
        });
        failed.map(|(name, lookup)| (name.as_str(), lookup.problem, lookup.queries))
    }

    /// Takes in an answer, which may have no addresses.
    pub fn learn(&mut self, name: &str, addresses: &[IpAddr], now: Time) {
        self.failing.remove(name);
        for (_, pinned) in self.pinned.iter_mut().filter(|(pattern, _)| pattern.matches(name)) {
            if pinned.len() < MAX_PINNED && !addresses.iter().all(|ip| pinned.contains(ip)) {
                Arc::make_mut(pinned).extend(addresses);
            }
        }
        let addresses: Arc<[IpAddr]> = addresses.iter().take(MAX_ANSWER).copied().collect();
        let answer = DnsAnswer { name: name.into(), addresses: addresses.clone(), at: now };
        for &ip in addresses.iter() {
            let known = self.by_address.entry(ip).or_default();
            known.answers.retain(|old| old.name != answer.name);
            if known.answers.len() == MAX_NAMES {
                known.answers.remove(0);
                known.crowded = true;
            }
            known.answers.push(answer.clone());
            self.by_age.set(ip, Some(now));
        }
        while self.by_age.len() > MAX_ADDRESSES
            && let Some(oldest) = self.by_age.pop_until(Time::NEVER)
        {
            self.by_address.remove(&oldest);
        }
    }

    /// The latest comes first.
    pub fn of(&self, ip: IpAddr) -> impl Iterator<Item = &str> {
        let answers = self.by_address.get(&ip).into_iter().flat_map(|known| &known.answers);
        answers.rev().map(|answer| &*answer.name)
    }

    /// The addresses that `name` has resolved to.
    pub fn addresses(&self, name: &str) -> impl Iterator<Item = IpAddr> {
        self.by_address.keys().copied().filter(move |&ip| self.of(ip).any(|own| own == name))
    }

    /// The addresses that serve every name of `ip`, itself among them. A connect does not say which
    /// name it is for, and one name's owner must not be able to draw another's clients.
    pub fn equivalents(&self, ip: IpAddr, now: Time) -> Vec<IpAddr> {
        let known = self.by_address.get(&ip).filter(|known| !known.crowded);
        let Some((latest, others)) = known.and_then(|known| known.answers.split_last()) else {
            return Vec::new();
        };
        let serves_all = |ip: &IpAddr| others.iter().all(|answer| answer.addresses.contains(ip));
        let fresh = latest.addresses.iter().filter(|_| now.since(latest.at) < FRESH);
        fresh.copied().filter(serves_all).collect()
    }
}
