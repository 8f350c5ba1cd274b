//! The table of the names that guarded programs have looked up, by the addresses that they got.
//!
//! A name outlives its TTL here, since connections do. The table is bounded instead.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use crate::{Time, timers::Timers};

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
}

#[derive(Clone, Debug, Default)]
struct Known {
    /// The latest comes last.
    answers: Vec<Answer>,
    /// It has had more names than are kept.
    crowded: bool,
}

#[derive(Clone, Debug)]
struct Answer {
    name: Arc<str>,
    addresses: Arc<[IpAddr]>,
    at: Time,
}

impl Names {
    /// Returns the addresses that it has taken in.
    pub fn learn(&mut self, name: &str, addresses: &[IpAddr], now: Time) -> Arc<[IpAddr]> {
        let addresses: Arc<[IpAddr]> = addresses.iter().take(MAX_ANSWER).copied().collect();
        let answer = Answer { name: name.into(), addresses: addresses.clone(), at: now };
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
        addresses
    }

    /// The latest comes first.
    pub fn of(&self, ip: IpAddr) -> impl Iterator<Item = &str> {
        let answers = self.by_address.get(&ip).into_iter().flat_map(|known| &known.answers);
        answers.rev().map(|answer| &*answer.name)
    }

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
