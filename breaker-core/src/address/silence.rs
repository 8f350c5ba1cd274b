//! Connections to one address whose TLS ClientHello has got no answer.
//!
//! A frozen server's kernel still completes handshakes, so those prove nothing here, and the
//! circuit's own streak cannot be used. Only an answer is a success. Like waiting handshakes, the
//! silent connections together count one failure per `connect_timeout`. One of them alone never
//! trips the address, since a filter may be dropping just the name that it asked for.

use std::time::Duration;

use crate::{Policy, Time};

/// Failures that are further apart belong to different outages.
const MEMORY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub(crate) struct Silence {
    /// The failures since the last answer, if there are any.
    streak: Option<Streak>,
    answered: Time,
}

#[derive(Clone, Copy, Debug)]
struct Streak {
    since: Time,
    failures: u32,
    last_counted: Time,
    first_connection: u64,
    has_several_connections: bool,
}

impl Silence {
    /// The server has answered some connection at this time.
    pub fn on_answered(&mut self, at: Time) {
        self.answered = self.answered.max(at);
        self.streak.take_if(|streak| streak.since < at);
    }

    /// A connection has been silent `since` then, and its client `gave_up` or still waits. Says
    /// whether that counts as one more failure.
    pub fn on_silent(
        &mut self,
        (id, since): (u64, Time),
        gave_up: bool,
        policy: &Policy,
        now: Time,
    ) -> bool {
        // The server has answered somebody since, so this one is waiting for a reason of its own.
        if since < self.answered || (!gave_up && now.since(since) < policy.connect_timeout) {
            return false;
        }
        self.streak.take_if(|streak| now.since(streak.last_counted) > MEMORY);
        let streak = self.streak.get_or_insert(Streak {
            since,
            failures: 0,
            last_counted: since,
            first_connection: id,
            has_several_connections: false,
        });
        streak.has_several_connections |= id != streak.first_connection;
        let due = streak.last_counted.max(since) + policy.connect_timeout;
        let counts = due <= now || (gave_up && streak.last_counted <= since);
        if counts {
            (streak.failures, streak.last_counted) = (streak.failures + 1, due.min(now));
        }
        counts
    }

    /// Since when there has been silence, if it is enough to trip the circuit.
    pub fn verdict(&self, policy: &Policy) -> Option<Time> {
        let streak = self.streak.filter(|streak| streak.has_several_connections)?;
        (streak.failures >= policy.failure_threshold).then_some(streak.since)
    }
}
