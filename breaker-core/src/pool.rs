//! Which endpoints of an upstream take requests.
//!
//! The answer changes only when a circuit does, so it is worked out then, as plain data that the
//! proxy reads without a lock.

use std::{sync::Arc, time::Duration};

use crate::{State, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UpstreamId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId(pub u32);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rotation {
    /// The active pool, taken in turn.
    pub turns: Vec<Member>,
    /// Usable fallback endpoints outside the active pool, for a request that has to move.
    pub reserve: Vec<Member>,
    /// Set if no endpoint is usable. If `turns` is not empty even so, enforcement is off.
    pub blocked: Option<Blocked>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member {
    /// The endpoint's place in its upstream's list.
    pub index: usize,
    pub pass: Pass,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pass {
    /// Go ahead, stamped with this generation.
    Free(u32),
    /// Ask for the trial slot first. If another request got it, go ahead only if not `enforced`.
    Trial { enforced: bool },
    /// It would be skipped, were enforcement on. Its outcomes feed no circuit.
    Shadow,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Blocked {
    /// The place of the endpoint whose trial comes soonest.
    pub index: usize,
    pub reason: Arc<str>,
    retry_at: Option<Time>,
    /// Advised when no trial is due at all.
    usual_wait: Duration,
    cap: Option<Duration>,
}

impl Blocked {
    /// Whole seconds until the soonest trial, rounded up, and at least 1.
    pub fn retry_after(&self, now: Time) -> u64 {
        let wait = self.retry_at.map_or(self.usual_wait, |at| at.since(now));
        let wait = wait.min(self.cap.unwrap_or(Duration::MAX));
        (wait.as_secs() + u64::from(wait.subsec_nanos() > 0)).max(1)
    }
}

/// What the pool needs to know of one endpoint.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Standing {
    pub fallback: bool,
    pub enforced: bool,
    pub state: State,
    /// `None` if it has to be skipped.
    pub pass: Option<Pass>,
    pub reason: Arc<str>,
    pub retry_at: Option<Time>,
    pub reset_timeout: Duration,
    pub max_retry_after: Option<Duration>,
}

impl Rotation {
    pub(crate) fn of(endpoints: &[&Standing], min_pool_size: usize) -> Self {
        // A HalfOpen endpoint does not count, so the fallback stays for the length of its trial.
        let counts = |e: &Standing| !e.fallback && (e.state == State::Closed || !e.enforced);
        let fallback_joins = endpoints.iter().filter(|e| counts(e)).count() < min_pool_size;
        let mut rotation = Self::default();
        for (index, endpoint) in endpoints.iter().enumerate() {
            let Some(pass) = endpoint.pass.or((!endpoint.enforced).then_some(Pass::Shadow)) else {
                continue;
            };
            let active = !endpoint.fallback || fallback_joins;
            let pool = if active { &mut rotation.turns } else { &mut rotation.reserve };
            pool.push(Member { index, pass });
        }
        if endpoints.iter().all(|endpoint| endpoint.pass.is_none()) {
            let soonest =
                endpoints.iter().enumerate().min_by_key(|(_, e)| e.retry_at.unwrap_or(Time::NEVER));
            rotation.blocked = soonest.map(|(index, endpoint)| Blocked {
                index,
                reason: endpoint.reason.clone(),
                retry_at: endpoint.retry_at,
                usual_wait: endpoint.reset_timeout,
                cap: endpoint.max_retry_after,
            });
        }
        rotation
    }

    /// The order in which request number `turn` tries the endpoints.
    pub fn order(&self, turn: usize) -> impl Iterator<Item = &Member> {
        let (before, from) = self.turns.split_at(turn % self.turns.len().max(1));
        from.iter().chain(before).chain(&self.reserve)
    }
}
