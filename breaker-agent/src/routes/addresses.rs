//! The addresses of one endpoint, as the model last published them, and whose turn it is.
//!
//! Nothing is decided here. The model says which addresses are ejected, and requests go round the
//! others. With every address ejected they are all used again, so this stops no request.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use breaker_core::{AddressPlan, Time};

use crate::clock;

#[derive(Default)]
pub struct Addresses {
    /// Each with the time at which a request last claimed to try it again. It is `None` while the
    /// endpoint has none of its own.
    all: ArcSwapOption<Vec<(AddressPlan, AtomicU64)>>,
    turn: AtomicUsize,
}

impl Addresses {
    /// Replaces what is known of them.
    pub fn publish(&self, plans: Vec<AddressPlan>) {
        let has_none = plans.is_empty();
        let all = plans.into_iter().map(|plan| (plan, AtomicU64::new(0)));
        self.all.store((!has_none).then(|| all.collect::<Vec<_>>().into()));
    }

    fn any(&self, is_meant: impl Fn(&AddressPlan) -> bool) -> bool {
        self.all.load().as_ref().is_some_and(|all| all.iter().any(|(plan, _)| is_meant(plan)))
    }

    /// Whether the endpoint's name has moved away from the address.
    pub fn has_left(&self, at: SocketAddr) -> bool {
        self.all.load().is_some() && !self.any(|plan| plan.address == at)
    }

    /// Whether there is more than one.
    pub fn are_several(&self) -> bool {
        self.all.load().as_ref().is_some_and(|all| all.len() > 1)
    }

    /// Whether the model wants to hear of a handshake with the address.
    pub fn is_unreachable(&self, at: SocketAddr) -> bool {
        self.any(|plan| plan.address == at && plan.is_unreachable)
    }

    /// Whether the model wants to hear of a request that the address has served.
    pub fn is_failing(&self, at: SocketAddr) -> bool {
        self.any(|plan| plan.address == at && plan.is_failing)
    }

    /// Whether requests pass the address over.
    pub fn is_ejected(&self, at: SocketAddr) -> bool {
        self.any(|plan| plan.address == at && plan.ejected_until.is_some())
    }

    /// Whether an address other than this one is believed to work.
    pub fn has_sound_besides(&self, at: SocketAddr) -> bool {
        self.any(|plan| plan.address != at && is_sound(plan))
    }

    /// The address for a request, or `None` if there is only one. `wanted` goes first unless it is
    /// ejected. A request that has `failed` at an address takes no further risk. The one request that
    /// tries an ejected address again has that chance to itself for `claim_lasts`.
    pub fn pick(
        &self,
        wanted: Option<SocketAddr>,
        failed: &[SocketAddr],
        claim_lasts: Duration,
    ) -> Option<SocketAddr> {
        let all = self.all.load();
        let all = all.as_ref().filter(|all| all.len() > 1)?;
        let plans = || all.iter().map(|(plan, _)| plan);
        if plans().any(|plan| Some(plan.address) == wanted && plan.ejected_until.is_none()) {
            return wanted;
        }
        let claims_retry = |(plan, claimed): &&(AddressPlan, AtomicU64)| {
            plan.ejected_until.filter(|_| failed.is_empty()).is_some_and(|until| {
                let now = clock::now();
                let claim = |last| (now >= until.max(Time(last) + claim_lasts)).then_some(now.0);
                claimed.fetch_update(Relaxed, Relaxed, claim).is_ok()
            })
        };
        if let Some((due, _)) = all.iter().find(claims_retry) {
            return Some(due.address);
        }
        // A retry must not use up a turn, or every first attempt would go to the address that fails.
        let turn = self.turn.fetch_add(usize::from(failed.is_empty()), Relaxed);
        let suits = |plan: &&AddressPlan| match failed {
            [] => plan.ejected_until.is_none(),
            _ => is_sound(plan) && !failed.contains(&plan.address),
        };
        let usable = || plans().filter(suits);
        let chosen = usable().nth(turn % usable().count().max(1));
        Some(chosen.unwrap_or(&all[turn % all.len()].0).address)
    }
}

fn is_sound(plan: &AddressPlan) -> bool {
    !plan.is_failing && !plan.is_unreachable
}
