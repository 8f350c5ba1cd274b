//! The guarded programs' connections: which are waited on, which have died, and when each is cut.
//!
//! The shell lists the kernel's sockets, and this table compares each list with the last. It hands
//! back orders for single connections. Each connection is judged by its own packets, since one flow
//! can die in a NAT or a balancer while the agent's dials, which take another port, get through.

mod record;
mod stalls;
mod types;

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    net::SocketAddr,
    time::Duration,
};

use record::Record;
pub(crate) use stalls::{Stalls, write_deadline};
pub use types::{
    Connection, ConnectionOrder, Keepalive, Owner, Scan, SocketState, Wait, WaitState, Waiting,
    WriteCut, WriteStall,
};

use crate::{Counts, Scope, Tables, Time};

/// Connections past this are not followed.
const MAX_CONNECTIONS: usize = 131_072;
/// Of one scan. The others get their turn in the next.
const MAX_ORDERS: usize = 256;
/// Clients that dial together may be accepted in another order than they spoke in.
const SAME_PLACE_IN_QUEUE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Connections {
    records: HashMap<u64, Record>,
}

/// What one scan says about the health of addresses, and what is to be done about it.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    /// When each address that has a record last sent any connection data.
    pub answers: HashMap<SocketAddr, Time>,
    /// Connections whose ClientHello has had no answer since then, and whether they have ended.
    pub silent: Vec<(Connection, Time, bool)>,
    /// Readers whose keepalive probes have had no answer since then, or with `None` no longer.
    pub stalled: Vec<(Connection, Option<Time>)>,
}

impl Connections {
    /// Takes in the state of some connections, or of all.
    pub fn on_scan(&mut self, scan: &Scan, tables: &Tables, counts: &impl Counts) -> Findings {
        let mut findings = Findings::default();
        // For each address, the earliest question that it has just answered.
        let mut dequeued = HashMap::<SocketAddr, Time>::new();
        let mut dequeue = |record: &Record, asked: Time| {
            let earliest = dequeued.entry(record.connection().address).or_insert(asked);
            *earliest = asked.min(*earliest);
        };
        for socket in &scan.sockets {
            let (id, address) = (socket.connection.id, socket.connection.address);
            let is_left_out =
                matches!(socket.connection.scope, Scope::Pod(pod) if !tables.quorum.has(pod));
            if is_left_out
                || (self.records.len() >= MAX_CONNECTIONS && !self.records.contains_key(&id))
            {
                continue;
            }
            let record = self.records.entry(id).or_insert_with(|| Record::new(socket, scan.at));
            let (hello, stalled) = (record.hello(), record.stalled_since());
            record.update(socket, scan.at, || watches_hello(tables, counts, address));
            if let Some(hello) = hello.filter(|_| socket.last_received.is_some()) {
                dequeue(record, hello.sent);
            }
            if stalled.or(record.stalled_since()).is_some() {
                findings.stalled.push((socket.connection, record.stalled_since()));
            }
            if let Some(at) =
                socket.last_received.filter(|_| tables.addresses.get(address).is_some())
            {
                let latest = findings.answers.entry(address).or_insert(at);
                *latest = at.max(*latest);
            }
        }
        for (_, record) in
            self.records.extract_if(|_, record| scan.is_complete && record.seen() < scan.at)
        {
            let connection = record.connection();
            findings.stalled.extend(record.stalled_since().map(|_| (connection, None)));
            match record.hello() {
                // A scan misses an answer that comes just before the close, but the hooks do not.
                Some(hello) if counts.last_answer(connection.address) > record.seen() => {
                    dequeue(&record, hello.sent);
                }
                Some(hello) => findings.silent.push((connection, hello.waits_since, true)),
                None => {}
            }
        }
        let mut asked = HashSet::new();
        for socket in &scan.sockets {
            let Some(record) = self.records.get_mut(&socket.connection.id) else { continue };
            let (Some(hello), address) = (record.hello(), socket.connection.address) else {
                continue;
            };
            // While a server answers those that came before, this one is only waiting its turn.
            if dequeued
                .get(&address)
                .is_some_and(|&first| first <= hello.sent + SAME_PLACE_IN_QUEUE)
            {
                record.on_queue_moved(scan.at);
            } else {
                findings.silent.push((socket.connection, hello.waits_since, false));
            }
            if asked.insert(address) {
                let latest = findings.answers.entry(address).or_default();
                *latest = counts.last_answer(address).max(*latest);
            }
        }
        findings
    }

    /// The orders that are due for the connections of a scan. If there are too many, those that end
    /// a connection or follow up a probe go first, and then those that were busy most recently.
    pub fn orders(&mut self, scan: &Scan, tables: &Tables) -> Vec<(Connection, ConnectionOrder)> {
        let records =
            scan.sockets.iter().filter_map(|socket| self.records.get(&socket.connection.id));
        let mut due: Vec<_> = records
            .filter_map(|record| {
                let order = record.next_order(tables)?;
                let is_routine =
                    matches!(order, ConnectionOrder::Inspect(_)) && !record.is_suspect();
                Some(((is_routine, Reverse(record.last_progress())), record.connection(), order))
            })
            .collect();
        due.sort_unstable_by_key(|&(rank, ..)| rank);
        due.truncate(MAX_ORDERS);
        for (_, connection, _) in &due {
            self.records.entry(connection.id).and_modify(Record::on_ordered);
        }
        due.into_iter().map(|(_, connection, order)| (connection, order)).collect()
    }

    /// Those of a scan whose wait for an answer would be cut if they were enforced.
    pub fn overdue(&self, scan: &Scan, tables: &Tables) -> Vec<Connection> {
        let records =
            scan.sockets.iter().filter_map(|socket| self.records.get(&socket.connection.id));
        records.filter(|record| record.is_overdue(tables)).map(Record::connection).collect()
    }

    /// Takes in who holds a connection, and when it was probed. Returns the connection if it is known.
    pub fn on_inspected(
        &mut self,
        id: u64,
        owner: Option<Owner>,
        probed: Option<Time>,
        now: Time,
    ) -> Option<Connection> {
        let record = self.records.get_mut(&id)?;
        record.on_inspected(owner, probed, now);
        Some(record.connection())
    }

    /// Whether the agent has found the process that holds the connection, and so can reach its socket.
    pub fn has_owner(&self, id: u64) -> bool {
        self.records.get(&id).is_some_and(Record::has_owner)
    }

    /// The long waits, in no order.
    pub fn waits(&self, now: Time) -> impl Iterator<Item = Wait> {
        self.records.values().filter_map(move |record| record.long_wait(now))
    }
}

/// Whether a first message to the address is a ClientHello, and its going unanswered matters.
fn watches_hello(tables: &Tables, counts: &impl Counts, at: SocketAddr) -> bool {
    let is_guarded = tables.addresses.get(at).is_some() || tables.discovers(at);
    is_guarded
        && tables.policy(at).watches_silence(tables.settings.discover)
        && counts.speaks_tls(at)
}
