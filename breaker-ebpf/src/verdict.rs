//! Whose rule decides about a caller, and whether it is enforced.

use breaker_common::{Control, EVERYONE, Key, Rule, mode};

use crate::maps;

/// Stands in for a missing rule. Without CAP_PERFMON, Linux 6.1 supposes that a later test for
/// `None` may be mispredicted, and rejects the read behind it: "invalid mem access 'scalar'".
pub static CLOSED: Rule = Rule {
    open_until: 0,
    held_until: 0,
    new_listeners_after: 0,
    cut_after: 0,
    trial_ttl: 0,
    stale_from: 0,
    steer_to: Key::NONE,
    targets: 0,
    generation: 0,
    flags: Rule::STAND_IN,
};

/// Whether the rule is from the map. The read is volatile, or the compiler would test the look-up's
/// result a second time, with the same complaint from the verifier.
#[inline(always)]
pub fn is_real(rule: &Rule) -> bool {
    // SAFETY: a reference is valid and aligned.
    let flags = unsafe { core::ptr::read_volatile(&raw const rule.flags) };
    flags & Rule::STAND_IN == 0
}

/// The rules that bear on one caller and one address.
pub struct Rules {
    pub shared: &'static Rule,
    /// That of the caller's pod or network namespace.
    pub own: &'static Rule,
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
        let own = if key.scope == EVERYONE { None } else { maps::rule(key) };
        Self { shared, own: own.unwrap_or(&CLOSED) }
    }

    /// The generation of the circuit that the caller's handshakes count for.
    #[inline(always)]
    pub fn generation(&self, key: &Key) -> u64 {
        // Plain reads become one through a chosen pointer, which Linux 6.1 rejects without CAP_PERFMON.
        let read = |rule: &Rule| {
            // SAFETY: a reference is valid and aligned.
            u64::from(unsafe { core::ptr::read_volatile(&raw const rule.generation) })
        };
        let (shared, own) = (read(self.shared), read(self.own));
        if key.scope == EVERYONE { shared } else { own }
    }

    /// `None` if the caller may simply go ahead. A socket that is `bound` to a source address, a
    /// device or a mark may take a path of its own, of which others' handshakes say nothing.
    #[inline(always)]
    pub fn decider(&self, key: &Key, bound: bool, control: &Control, now: u64) -> Option<Decider> {
        let shared = Decider { rule: self.shared, scope: EVERYONE };
        if self.shared.has(Rule::FORCED) && self.shared.is_open(now) {
            return Some(shared);
        }
        if !bound && self.own.is_tripped(now) {
            return Some(Decider { rule: self.own, scope: key.scope });
        }
        // A server or a NetworkPolicy may admit some callers and not others. So whoever has a path of
        // its own is refused for others' sake only if the server itself was found to be failing.
        let applies = if bound || key.scope != EVERYONE {
            now < self.shared.held_until && !self.shared.has(Rule::HELD_FOR_PATH)
        } else {
            self.shared.is_tripped(now)
        };
        let knows_better = || maps::last_reached(key).is_some_and(|at| now < *at + control.recent);
        (applies && !(key.is_in_pod() && knows_better())).then_some(shared)
    }

    /// The rule that sends this caller to another address, if one does. A pod or namespace is not
    /// steered while its own circuit wants a trial, since the agent may not be able to dial from there.
    #[inline(always)]
    pub fn steering(&self, key: &Key, control: &Control, now: u64) -> Option<&'static Rule> {
        let steers = |rule: &Rule| {
            u64::from(rule.steer_to.port()) | rule.targets != 0 && is_enforced(rule, key, control)
        };
        if steers(self.own) {
            let wants_trial = self.own.open_until != 0
                && now >= self.own.open_until
                && maps::counters(key).is_some_and(|it| it.trial_since < self.own.open_until);
            return (!wants_trial).then_some(self.own);
        }
        let applies =
            !key.is_in_namespace() || now < self.shared.held_until || self.shared.has(Rule::FORCED);
        (applies && steers(self.shared)).then_some(self.shared)
    }
}

/// `key` is in the caller's scope. A pod's mode beats the rule, and a pause beats both.
#[inline(always)]
pub fn is_enforced(rule: &Rule, key: &Key, control: &Control) -> bool {
    if rule.has(Rule::EXEMPT) || control.paused != 0 {
        return false;
    }
    match if key.is_in_pod() { maps::mode_of(key.scope) } else { None } {
        Some(mode::OBSERVE) => false,
        Some(mode::ENFORCE) => true,
        _ => rule.has(Rule::ENFORCE),
    }
}
