//! Which endpoints of an upstream take requests.
//!
//! The answer changes only when a circuit does, so it is worked out then, as plain data that the
//! proxy reads without a lock.

use std::time::Duration;

use crate::{Cause, State, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UpstreamId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId(pub u32);

/// `E` names an endpoint. The proxy swaps the ids for its own records, with [`Rotation::map`].
#[derive(Clone, Debug, PartialEq)]
pub struct Rotation<E = EndpointId> {
    /// The active pool, taken in turn.
    pub turns: Vec<Member<E>>,
    /// Usable fallback endpoints outside the active pool, for a request that has to move.
    pub reserve: Vec<Member<E>>,
    /// Set if no endpoint is usable. If `turns` is not empty even so, enforcement is off.
    pub blocked: Option<Blocked<E>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member<E> {
    pub endpoint: E,
    pub pass: Pass,
    /// When it recovered, or 0 if it never had to. `None` unless it is Closed.
    pub closed_since: Option<Time>,
    /// It has left a connect unanswered, so requests try its equals first.
    pub avoided: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pass {
    /// Go ahead, stamped with this generation.
    Free(u32),
    /// Claim the trial slot first.
    Trial(TrialSlot),
    /// It would be skipped, were enforcement on. Its outcomes feed no circuit.
    ObserveOnly,
}

/// The terms on which a request may claim an endpoint's one trial. The proxy keeps the time of the
/// last claim and swaps it, as the connect hook does for an address, so it never waits for the model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TrialSlot {
    pub generation: u32,
    /// A claim from before this is over.
    pub from: Time,
    /// So is a claim that is older than this.
    pub ttl: Duration,
    /// If false, a request that finds the slot taken goes ahead even so.
    pub enforced: bool,
}

impl TrialSlot {
    /// Whether a request may claim the slot, given when it was last claimed.
    pub fn is_free(&self, last_claim: Time, now: Time) -> bool {
        last_claim < self.from || now >= last_claim + self.ttl
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Blocked<E> {
    /// The endpoint whose trial comes soonest.
    pub endpoint: E,
    pub cause: Cause,
    retry_at: Option<Time>,
    /// Advised when no trial is due at all.
    usual_wait: Duration,
    cap: Option<Duration>,
}

impl<E> Blocked<E> {
    /// Whole seconds until the soonest trial, rounded up, and at least 1.
    pub fn retry_after(&self, now: Time) -> u64 {
        let wait = self.retry_at.map_or(self.usual_wait, |at| at.since(now));
        let wait = wait.min(self.cap.unwrap_or(Duration::MAX));
        (wait.as_secs() + u64::from(wait.subsec_nanos() > 0)).max(1)
    }
}

/// What the pool needs to know of one endpoint.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct EndpointStatus {
    pub fallback: bool,
    pub enforced: bool,
    pub state: State,
    pub closed_since: Option<Time>,
    /// Connects to each of its addresses have gone unanswered.
    pub is_doubtful: bool,
    /// `None` if it has to be skipped.
    pub pass: Option<Pass>,
    pub cause: Cause,
    pub retry_at: Option<Time>,
    pub reset_timeout: Duration,
    pub max_retry_after: Option<Duration>,
}

impl Rotation {
    /// The rotation of one upstream, given the status of each of its endpoints in order.
    pub(crate) fn of(pool: &[(EndpointId, &EndpointStatus)], min_pool_size: usize) -> Self {
        // A HalfOpen endpoint does not count, so the fallback stays for the length of its trial.
        let counts = |status: &EndpointStatus| {
            !status.fallback && (status.state == State::Closed || !status.enforced)
        };
        let fallback_joins =
            pool.iter().filter(|(_, status)| counts(status)).count() < min_pool_size;
        // A fallback is no equal, so only an open circuit sends requests there.
        let has_sound_equal = pool.iter().any(|(_, status)| counts(status) && !status.is_doubtful);
        let mut rotation = Self::default();
        for &(endpoint, status) in pool {
            let Some(pass) = status.pass.or((!status.enforced).then_some(Pass::ObserveOnly)) else {
                continue;
            };
            let active = !status.fallback || fallback_joins;
            let members = if active { &mut rotation.turns } else { &mut rotation.reserve };
            let avoided = status.is_doubtful && has_sound_equal;
            members.push(Member { endpoint, pass, closed_since: status.closed_since, avoided });
        }
        if pool.iter().all(|(_, status)| status.pass.is_none()) {
            let soonest =
                pool.iter().min_by_key(|(_, status)| status.retry_at.unwrap_or(Time::NEVER));
            rotation.blocked = soonest.map(|&(endpoint, status)| Blocked {
                endpoint,
                cause: status.cause.clone(),
                retry_at: status.retry_at,
                usual_wait: status.reset_timeout,
                cap: status.max_retry_after,
            });
        }
        rotation
    }

    /// Puts the caller's own record in the place of each id. One that it lacks is left out.
    pub fn map<E>(self, find: impl Fn(EndpointId) -> Option<E>) -> Rotation<E> {
        let convert = |members: Vec<Member<EndpointId>>| {
            let found = |Member { endpoint, pass, closed_since, avoided }| {
                Some(Member { endpoint: find(endpoint)?, pass, closed_since, avoided })
            };
            let mut converted = Vec::with_capacity(members.len());
            converted.extend(members.into_iter().filter_map(found));
            converted
        };
        let blocked =
            self.blocked.and_then(|Blocked { endpoint, cause, retry_at, usual_wait, cap }| {
                Some(Blocked { endpoint: find(endpoint)?, cause, retry_at, usual_wait, cap })
            });
        Rotation { turns: convert(self.turns), reserve: convert(self.reserve), blocked }
    }
}

impl<E> Default for Rotation<E> {
    fn default() -> Self {
        Self { turns: Vec::new(), reserve: Vec::new(), blocked: None }
    }
}

impl<E> Rotation<E> {
    /// The order in which request number `turn` tries the endpoints.
    pub fn order(&self, turn: usize) -> impl Iterator<Item = &Member<E>> {
        let (before, from) = self.turns.split_at(turn % self.turns.len().max(1));
        from.iter().chain(before).chain(&self.reserve)
    }
}
