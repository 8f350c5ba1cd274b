//! When the agent dials for health.
//!
//! Each address's record says which dial its own budget allows next. This adds the switches, and
//! the limit for all addresses together. The shell only makes the dials that it is handed, so the
//! whole budget can be tested on a virtual clock.

use std::{net::SocketAddr, time::Duration};

use super::{backends, enforcement, steering};
use crate::{
    PodId, Scope, Tables, Target, Time, Trace,
    address::{Dial, Urgency},
    timers::Timers,
};

/// The share of the time that one SYN takes, which makes at most 100 a second.
const SPACING: Duration = Duration::from_millis(10);
/// The agent tries an address for so long after a pod's trip has completed a quorum.
const QUORUM_WINDOW: Duration = Duration::from_secs(3);

/// Dials that are to be made at once, and answered with [`crate::Event::Checked`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Check {
    /// One dial, from the network namespace of `scope`, which may wait for `lifetime`.
    Recheck { address: SocketAddr, scope: Scope, lifetime: Duration },
    /// No dial, but a look at where some of a pod's connections went. Each has an answer of its own.
    Trace { pod: PodId, traces: Vec<Trace> },
}

/// The rechecks that are wanted, by when they are due.
#[derive(Debug, Default)]
pub(crate) struct Rechecks {
    /// One queue for each [`Urgency`], in that order.
    queues: [Timers<(SocketAddr, Scope), Time>; 2],
    not_before: Time,
}

impl Rechecks {
    /// Puts the next dial of each of the address's scopes into the queues.
    pub fn schedule(&mut self, tables: &Tables, at: SocketAddr, now: Time) {
        for (scope, _) in tables.addresses.get(at).into_iter().flat_map(|address| address.scopes())
        {
            self.enqueue((at, scope), wanted(tables, at, scope, now));
        }
    }

    fn enqueue(&mut self, key: (SocketAddr, Scope), dial: Option<Dial>) {
        for (queue, urgency) in self.queues.iter_mut().zip([Urgency::Awaited, Urgency::Idle]) {
            queue.set(key, dial.filter(|dial| dial.urgency == urgency).map(|dial| dial.due));
        }
    }

    /// When a dial may next be due.
    pub fn deadline(&self) -> Option<Time> {
        self.queues.iter().filter_map(Timers::first).min().map(|due| due.max(self.not_before))
    }

    /// The dial that is to begin now, if there is one. It may no longer be wanted when its turn comes.
    pub fn poll(&mut self, tables: &mut Tables, now: Time) -> Option<Check> {
        while now >= self.not_before {
            let (address, scope) = self.queues.iter_mut().find_map(|queue| queue.pop_until(now))?;
            match wanted(tables, address, scope, now) {
                Some(dial) if dial.due <= now => {
                    let health = tables.addresses.get_mut(address)?.health_mut(scope)?;
                    health.on_dial_began(dial, now);
                    self.not_before = now + SPACING * dial.syns();
                    return Some(Check::Recheck { address, scope, lifetime: dial.lifetime });
                }
                later => self.enqueue((address, scope), later),
            }
        }
        None
    }
}

/// The next dial to the address from this scope.
fn wanted(tables: &Tables, at: SocketAddr, scope: Scope, now: Time) -> Option<Dial> {
    let address =
        tables.addresses.get(at).filter(|address| address.circuit().forced().is_none())?;
    let health = address.health(scope)?;
    // No client comes by an address that is steered from, so none could be its trial.
    let is_steered_from = health.circuit().opened_at().is_some()
        && steering::alternatives(tables, at, now).all().next().is_some();
    let is_for_endpoint =
        scope == Scope::Shared && tables.awaiting_recheck(at, now).next().is_some();
    let is_wanted =
        is_steered_from || is_for_endpoint || backends::wants_dial(tables, at, scope, now);
    let verdict = (scope == Scope::Shared).then(|| tables.quorum.verdict(address)).flatten();
    let for_quorum = verdict.map(|(_, reached)| (reached, reached + QUORUM_WINDOW));
    health
        .next_dial(is_wanted, for_quorum, now)
        .filter(|_| enforcement(tables, Target::Address(at), scope).is_enforced())
}
