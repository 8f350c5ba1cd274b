//! The rules that decide when a Closed circuit opens. Recovery is the circuit's own business.

mod leaky;
mod rate;

use crate::{Cause, Fault, Liveness, Policy, Time};

/// What a rule remembers of the time since the circuit closed.
#[derive(Clone, Debug)]
pub enum Memory {
    Naive { streak: u32 },
    Leaky(leaky::Bucket),
    Rate(rate::Window),
    Ignore,
}

impl Memory {
    /// What `rule` remembers of a circuit that has just closed.
    pub fn new(rule: Liveness) -> Self {
        match rule {
            Liveness::Naive => Self::Naive { streak: 0 },
            Liveness::Leaky => Self::Leaky(leaky::Bucket::default()),
            Liveness::Rate => Self::Rate(rate::Window::default()),
            Liveness::Ignore => Self::Ignore,
        }
    }

    /// Takes in `count` successes.
    pub fn on_successes(&mut self, count: u64, policy: &Policy, now: Time) {
        match self {
            Self::Naive { streak } => *streak = 0,
            Self::Rate(window) => window.add(count, 0, &policy.rate, now),
            Self::Leaky(_) | Self::Ignore => {}
        }
    }

    /// Gives the cause if this failure opens the circuit.
    pub fn on_failure(&mut self, last: Fault, policy: &Policy, now: Time) -> Option<Cause> {
        match self {
            Self::Naive { streak } => {
                *streak += 1;
                (*streak >= policy.failure_threshold)
                    .then_some(Cause::Streak { failures: *streak, last })
            }
            Self::Leaky(bucket) => bucket.on_failure(last, &policy.leaky, now),
            Self::Rate(window) => window.on_failure(last, &policy.rate, now),
            Self::Ignore => None,
        }
    }
}
