//! When the agent dials an address itself, and what that dial has to show.

use std::{net::SocketAddr, time::Duration};

use crate::{Fault, Tables, Time, address::Address, evidence::Evidence, steering};

/// Rechecks begin this long before a waiting handshake could be cut. With the default settings the
/// agent then dials at 8.5 s and 9.5 s, and sees the end of an outage that the client, whose next
/// SYN is not due yet, would outlast.
const LEAD: Duration = Duration::from_millis(1_500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recheck {
    /// A SYN has to be answered. It holds the `connect_timeout`.
    Handshake(Duration),
    /// The server's program has to say something, `within` this time.
    Answer { tls: bool, within: Duration },
}

/// How a [`Recheck::Answer`] has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// Data came, or the connection was closed or reset. Each takes a peer that is not frozen.
    Came,
    /// The connection was accepted, and nothing came.
    Missing,
    NoConnection,
    Void,
}

/// The recheck that is wanted, and from when.
pub(crate) fn wanted(tables: &Tables, at: SocketAddr, now: Time) -> Option<(Time, Recheck)> {
    let address = tables.addresses.get(at)?;
    let (policy, at_once) = (address.policy(), Time::default());
    let scopes = || address.scopes().map(|(_, evidence)| evidence);
    let silent = scopes().filter_map(|evidence| match evidence.tripped_by() {
        Some(&Fault::Silence { tls }) => Some((at_once, tls)),
        Some(_) => None,
        None => {
            evidence.suspicion().silence().map(|it| (it.since + policy.connect_timeout, it.tls))
        }
    });
    if let Some((from, tls)) = silent.min() {
        return Some((from, Recheck::Answer { tls, within: policy.cut_after() }));
    }
    let is_suspect = |evidence: &Evidence| {
        evidence.tripped_by() == Some(&Fault::Stalled)
            || evidence.suspicion().stalled_since().is_some()
            || evidence.suspicion().lost().is_some()
    };
    let has_tripped = address.circuit().opened_at().is_some();
    // No client comes by an address that is steered from, so none could be its trial.
    let is_steered_from = || has_tripped && !steering::alternatives(tables, at, now).is_empty();
    let from = if scopes().any(is_suspect) || address.is_unverified() || is_steered_from() {
        at_once
    } else {
        for_handshakes(tables, address).filter(|_| policy.recheck)?
    };
    Some((from, Recheck::Handshake(policy.connect_timeout)))
}

fn for_handshakes(tables: &Tables, address: &Address) -> Option<Time> {
    if address.circuit().opened_at().is_some() || tables.quorum.verdict(address).is_some() {
        return Some(Time::default());
    }
    Some(address.shared().waiting_since()? + address.policy().cut_after().saturating_sub(LEAD))
}
