//! What is to be done about established connections to an address.

use std::{net::SocketAddr, time::Duration};

use crate::{Fault, Liveness, Refuse, Scope, Tables, Time, address::Address, address_reports};

/// It holds for the callers of one scope.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Watch {
    /// A stall is a reason to dial the address.
    pub stalls: bool,
    /// A ClientHello that gets no answer is a reason to.
    pub tls_silence: bool,
    /// Anything else that gets no answer is one too.
    pub any_silence: bool,
    pub stall_timeout: Option<Duration>,
    /// How long a connection must have gone unanswered to be worth a report.
    pub slow_after: Duration,
    /// And how long, before it may be cut.
    pub cut_after: Duration,
    /// The agent is not only observing, so connections may be touched.
    pub enforced: bool,
    /// The circuit that decides about these callers has tripped.
    pub tripped: bool,
}

/// `None` if the address is neither listed nor to be discovered, or the pod is not enrolled.
pub fn watch(tables: &Tables, at: SocketAddr, scope: Scope, now: Time) -> Option<Watch> {
    let is_enrolled = match scope {
        Scope::Pod(pod) => tables.quorum.has(pod),
        _ => !tables.quorum.tells_pods_apart(),
    };
    let discovery = || tables.discovers(at).then(|| tables.unlisted_policy(at));
    let policy = tables.addresses.get(at).map(Address::policy).or_else(discovery)?;
    let can_trip = policy.liveness != Liveness::Ignore;
    let timeouts_count = can_trip && policy.break_on.counts(&Fault::CONNECT_TIMEOUT);
    // One silent backend says nothing about the others, and a dial cannot tell which it is.
    let is_one_server = !tables.is_balanced(at);
    let any_silence = can_trip && policy.break_on.silence && is_one_server;
    let exempt = policy.refuse == Refuse::Never || tables.never_refuses(at);
    let tripped = address_reports(tables, at, now).any(|it| {
        let shares_path = it.scope == Scope::Shared && !matches!(scope, Scope::Namespace(_));
        (it.scope == scope || shares_path) && it.rule.open_until.or(it.rule.held_until).is_some()
    });
    is_enrolled.then_some(Watch {
        stalls: timeouts_count && (policy.recheck || policy.stall_timeout.is_some()),
        tls_silence: any_silence || (timeouts_count && tables.settings.discover && is_one_server),
        any_silence,
        stall_timeout: policy.stall_timeout,
        slow_after: policy.slow_after(),
        cut_after: policy.cut_after(),
        enforced: tables.enforces(scope, policy.enabled) && !exempt,
        tripped,
    })
}
