//! The connections whose packets are not being acknowledged, and when a stalled write is cut.
//!
//! A writer retransmits only about six times in 20 s. On a link that loses 30% each way, one write
//! in a hundred loses them all. So a connection that shows signs of loss gets much longer.

use std::{collections::BTreeMap, net::SocketAddr};

use super::{Connection, WriteCut, WriteStall, record::stall_limit};
use crate::{Policy, Scope, Tables, Time};

/// Stalls past this are not followed, and so not cut.
pub const MAX_STALLS: usize = 16_384;
/// A connection is lossy if it has resent at least so many segments, and one in so many of all.
const LOSSY: (u32, u32) = (2, 20);
/// A lossy connection gets this many times `stall_timeout`, which is three more retransmissions.
const LOSSY_PATIENCE: u32 = 8;

#[derive(Debug, Default)]
pub(crate) struct Stalls(BTreeMap<(SocketAddr, u64), Stall>);

#[derive(Debug)]
struct Stall {
    scope: Scope,
    since: Time,
    /// `None` for a reader, whose stall is one of keepalive probes.
    write: Option<WriteStall>,
    /// What the hooks were last told.
    planned: Option<WriteCut>,
    has_ended: bool,
}

impl Stalls {
    /// A connection has had no acknowledgement since then.
    pub fn on_stalled(&mut self, connection: Connection, since: Time, write: Option<WriteStall>) {
        let key = (connection.address, connection.id);
        let planned = self.0.get(&key).map(|stall| stall.planned);
        if planned.is_some() || self.0.len() < MAX_STALLS {
            let (scope, planned) = (connection.scope, planned.flatten());
            self.0.insert(key, Stall { scope, since, write, planned, has_ended: false });
        }
    }

    /// Its write, or else its probe, was acknowledged after all, or it has closed.
    pub fn on_ended(&mut self, connection: Connection, is_write: bool) {
        if let Some(stall) = self.0.get_mut(&(connection.address, connection.id)) {
            stall.has_ended |= stall.write.is_some() == is_write;
        }
    }

    fn running(&self, at: SocketAddr, now: Time) -> impl Iterator<Item = &Stall> {
        let all = self.0.range((at, 0)..=(at, u64::MAX)).map(|(_, stall)| stall);
        all.filter(move |stall| !stall.is_over(now))
    }

    /// The connections to the address that have stalled.
    pub fn connections(&self, at: SocketAddr, now: Time) -> impl Iterator<Item = Connection> {
        let running = self.0.range((at, 0)..=(at, u64::MAX)).filter(move |it| !it.1.is_over(now));
        running.map(|(&(address, id), stall)| Connection { id, address, scope: stall.scope })
    }

    /// Since when the oldest connection from this scope to the address has stalled.
    pub fn oldest(&self, at: SocketAddr, scope: Scope, now: Time) -> Option<Time> {
        self.running(at, now).filter(|stall| stall.scope == scope).map(|stall| stall.since).min()
    }

    /// When the next of the address's stalls lapses, unless it is reported again.
    pub fn deadline(&self, at: SocketAddr, now: Time) -> Option<Time> {
        self.running(at, now).filter_map(|stall| Some(stall.write?.lapses)).min()
    }

    /// Forgets the address's stalls that are over, and returns the cuts that differ from the last plan.
    pub fn compare(
        &mut self,
        tables: &Tables,
        at: SocketAddr,
        has_owner: impl Fn(u64) -> bool,
        now: Time,
    ) -> Vec<(u64, Option<WriteCut>)> {
        let mut changes = Vec::new();
        let compare = |&(_, id): &(SocketAddr, u64), stall: &mut Stall| {
            let cut = stall.cut(tables, at, has_owner(id)).filter(|_| !stall.is_over(now));
            if std::mem::replace(&mut stall.planned, cut) != cut {
                changes.push((id, cut));
            }
            stall.is_over(now)
        };
        self.0.extract_if((at, 0)..=(at, u64::MAX), compare).for_each(drop);
        changes
    }
}

impl Stall {
    fn is_over(&self, now: Time) -> bool {
        self.has_ended || self.write.is_some_and(|write| now >= write.lapses)
    }

    fn cut(&self, tables: &Tables, at: SocketAddr, has_owner: bool) -> Option<WriteCut> {
        let write = self.write.filter(|write| !write.has_own_timeout)?;
        let (limit, health) = (stall_limit(tables, at, self.scope)?, tables.health(at, self.scope));
        let dials_fail = health.is_some_and(|health| health.dials_fail());
        let is_down = dials_fail && health.is_some_and(|health| health.tripped_by().is_some());
        let is_lossy = has_lost_packets(&write)
            || health.is_some_and(|health| health.is_lossy_since(self.since));
        let patience = if is_lossy && !is_down { limit * LOSSY_PATIENCE } else { limit };
        Some(WriteCut {
            deadline: self.since + patience,
            adds_retransmission: has_owner,
            delays_retransmission: dials_fail,
        })
    }
}

fn has_lost_packets(&WriteStall { earlier: (sent, resent), .. }: &WriteStall) -> bool {
    resent >= LOSSY.0 && resent.saturating_mul(LOSSY.1) >= sent
}

/// When a stalled write would be cut if it were enforced, going by its own packets alone.
pub(crate) fn write_deadline(write: &WriteStall, policy: &Policy) -> Option<Time> {
    let limit = policy.stall_limit().filter(|_| !write.has_own_timeout)?;
    Some(write.since + if has_lost_packets(write) { limit * LOSSY_PATIENCE } else { limit })
}
