//! Whose rule decides about a caller, and whether it is enforced.

use breaker_common::{Control, EVERYONE, Key, Rule};

use crate::maps;

/// Stands in for a missing rule. Without CAP_PERFMON, Linux 6.1 supposes that a later test for
/// `None` may be mispredicted, and rejects the read behind it: "invalid mem access 'scalar'".
pub static CLOSED: Rule =
    Rule { open_until: 0, held_until: 0, trial_ttl: 0, generation: 0, flags: 0 };

/// The rules that bear on one caller and one address.
pub struct Rules {
    pub shared: &'static Rule,
    pub pod: &'static Rule,
}

/// The rule that decides, which is Open or HalfOpen.
pub struct Decider {
    pub rule: &'static Rule,
    pub scope: u64,
}

impl Rules {
    /// `key` is in the caller's scope.
    #[inline(always)]
    pub fn of(key: &Key, shared: &'static Rule) -> Self {
        let pod = if key.scope == EVERYONE { None } else { maps::rule(key) };
        Self { shared, pod: pod.unwrap_or(&CLOSED) }
    }

    /// `None` if the caller may simply go ahead.
    #[inline(always)]
    pub fn decider(&self, key: &Key, control: &Control, now: u64) -> Option<Decider> {
        if key.scope != EVERYONE && !self.shared.has(Rule::FORCED) {
            // A pod that tripped the address answers to its own circuit alone. It may be cut off
            // by a NetworkPolicy, and would fail the node's trial every time.
            if self.pod.is_tripped(now) {
                return Some(Decider { rule: self.pod, scope: key.scope });
            }
            if self.shared.is_tripped(now)
                && maps::last_reached(key).is_some_and(|at| now < *at + control.recent)
            {
                return None;
            }
        }
        self.shared.is_tripped(now).then_some(Decider { rule: self.shared, scope: EVERYONE })
    }
}

#[inline(always)]
pub fn is_enforced(rule: &Rule, control: &Control) -> bool {
    rule.has(Rule::ENFORCE) && !rule.has(Rule::EXEMPT) && control.paused == 0
}
