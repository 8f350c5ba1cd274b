//! The one place that says whether a caller may be steered, refused or cut.
//!
//! Rules, rotations, checks and cuts all ask here, so `pause`, `observe_only` and `force closed`
//! hold everywhere. The hooks cannot ask, and are handed the three inputs instead: the rule's flags,
//! the pod's mode and the pause.

use crate::{PodMode, Refuse, Scope, State, Tables, Target};

/// What the agent may do about the calls that one scope makes to one target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Enforcement {
    Enforced,
    /// The agent counts what it would have done, and sends no packet of its own.
    Observed,
    /// The target is not the agent's to touch, whatever the switches say.
    Exempt,
}

impl Enforcement {
    /// For a target that is not exempt, and whose policy is `enabled` or not. A pod's mode beats
    /// the policy, and a pause beats both.
    pub fn of_switches(tables: &Tables, scope: Scope, enabled: bool) -> Self {
        let mode =
            if let Scope::Pod(pod) = scope { tables.quorum.mode(pod) } else { PodMode::Inherit };
        let is_on = mode == PodMode::Enforce || (enabled && mode == PodMode::Inherit);
        if is_on && !tables.is_paused() { Self::Enforced } else { Self::Observed }
    }

    /// Whether the agent may act.
    pub fn is_enforced(self) -> bool {
        self == Self::Enforced
    }
}

/// Says what governs the calls from `scope` to `target`.
pub fn enforcement(tables: &Tables, target: Target, scope: Scope) -> Enforcement {
    let policy = match target {
        Target::Endpoint(id) => tables.endpoint_circuit(id).map(|circuit| circuit.policy()),
        Target::Address(at) => Some(tables.policy(at)).filter(|policy| {
            (tables.addresses.get(at).is_some() || tables.discovers(at))
                && policy.refuse != Refuse::Never
                && !tables.never_refuses(at)
                && !tables.is_spared(at)
        }),
    };
    let is_enrolled = !matches!(scope, Scope::Pod(pod) if !tables.quorum.has(pod));
    match policy.filter(|_| is_enrolled && tables.forced(target) != Some(State::Closed)) {
        Some(policy) => Enforcement::of_switches(tables, scope, policy.enabled),
        None => Enforcement::Exempt,
    }
}
