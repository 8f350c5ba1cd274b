//! Carries out the model's orders about single connections: finds their owners, probes them, and ends
//! them. It decides nothing, except to stand back from a socket that has changed since the order.

use std::{collections::HashMap, io::ErrorKind, time::Duration};

use breaker_common::Process;
use breaker_core::{
    Connection, ConnectionOrder, Event as Fact, Fault, Keepalive, Scan, Time, Waiting,
};
use tokio::time::sleep;

use super::{
    diag::Diag,
    keepalive::{self, Timeouts},
    owner::{Holder, Owners},
    scan::{Known, Scanner},
};
use crate::{
    clock,
    event::{Event, Events, SocketTask},
};

/// A connection is looked up by itself for so long after its last probe.
const FOLLOWED: Duration = Duration::from_secs(6);
/// The kernel's ages are rounded, and a probe follows a second of quiet.
const ROUNDING: Duration = Duration::from_millis(500);

pub struct Executor {
    events: Events,
    owners: Owners,
    /// By cookie, the connections whose last probe has not been answered.
    probed: HashMap<u64, Probed>,
    /// By cookie, the process in which each connection was last found.
    holders: HashMap<u64, Holder>,
    has_warned: bool,
}

struct Probed {
    at: Time,
    /// The keepalive that its owner had set, which is put back once the peer has answered.
    own: Option<Timeouts>,
}

impl Executor {
    /// Its answers and warnings go to `events`.
    pub fn new(events: Events) -> Self {
        let (owners, probed, holders) = Default::default();
        Self { events, owners, probed, holders, has_warned: false }
    }

    /// The connections whose probe may be about to be answered.
    pub fn probed(&self) -> impl Iterator<Item = u64> {
        let now = clock::now();
        self.probed
            .iter()
            .filter(move |(_, probed)| now.since(probed.at) < FOLLOWED)
            .map(|(&id, _)| id)
    }

    /// Drops what is remembered of the connections that the last full scan has not found.
    pub fn forget_closed(&mut self, scanner: &Scanner) {
        self.probed.retain(|&id, _| scanner.known(id).is_some());
        self.holders.retain(|&id, _| scanner.known(id).is_some());
        self.owners.forget_ended();
    }

    /// Gives each socket whose probe was answered its own keepalive back.
    pub fn on_scan(&mut self, scan: &Scan, scanner: &Scanner) {
        for socket in &scan.sockets {
            let id = socket.connection.id;
            if self.probed.get(&id).is_some_and(|probed| socket.last_heard + ROUNDING > probed.at)
                && let Some(own) = self.probed.remove(&id).and_then(|probed| probed.own)
                && let Some((holder, known)) = self.holders.get(&id).zip(scanner.known(id))
            {
                holder.copy(known.handle.inode).inspect(|socket| keepalive::restore(socket, own));
            }
        }
    }

    /// Does one task for the control loop.
    pub async fn carry_out(&mut self, task: SocketTask, scanner: &Scanner) {
        match task {
            SocketTask::ClearTimeout(id) => {
                let found = self.holders.get(&id).zip(scanner.known(id));
                let socket = found.and_then(|(holder, known)| holder.copy(known.handle.inode));
                _ = socket.map(|socket| socket.set_tcp_user_timeout(None));
            }
            SocketTask::Orders(orders) => self.on_orders(orders, scanner).await,
        }
    }

    async fn on_orders(&mut self, orders: Vec<(Connection, ConnectionOrder)>, scanner: &Scanner) {
        let orders: Vec<_> = orders
            .into_iter()
            .filter_map(|(connection, order)| Some((scanner.known(connection.id)?, order)))
            .collect();
        let wanted = orders
            .iter()
            .filter_map(|(known, _)| Some((scanner.cgroup_of(known)?, known.handle.inode)));
        let mut found = self.owners.find(wanted);
        let (mut usual, mut timed_out) = (HashMap::new(), Vec::new());
        for (known, order) in orders {
            let (id, holder) = (known.connection.id, found.remove(&known.handle.inode));
            let is_awaited =
                holder.as_ref().is_some_and(|holder| holder.owner.waiting != Waiting::No);
            let socket = || holder.as_ref()?.copy(known.handle.inode);
            match order {
                ConnectionOrder::Inspect(terms) => {
                    let terms = terms.filter(|terms| is_awaited || !terms.only_if_awaited);
                    let probed = terms.and_then(|terms| {
                        let usual = usual
                            .entry(known.namespace)
                            .or_insert_with(|| Timeouts::usual(known.namespace));
                        self.probe(id, &socket()?, terms, *usual)
                    });
                    let owner = holder.as_ref().map(|holder| holder.owner.clone());
                    self.events
                        .send(Event::Model(Fact::Inspected { id, owner, probed }, None))
                        .await;
                }
                ConnectionOrder::TimeOut => {
                    let socket = socket().filter(|_| is_awaited && self.probed.contains_key(&id));
                    timed_out
                        .extend(socket.and_then(keepalive::TimeOut::begin).map(|cut| (known, cut)));
                }
                ConnectionOrder::Abort(fault) => self.abort(known, fault, holder.as_ref()).await,
            }
            self.holders.extend(holder.map(|holder| (id, holder)));
        }
        if !timed_out.is_empty() {
            sleep(keepalive::TIMER_FIRED).await;
        }
        let ended: Vec<_> = timed_out
            .into_iter()
            .filter(|(_, cut)| cut.has_ended_it())
            .map(|(known, _)| known)
            .collect();
        for known in ended {
            self.probed.remove(&known.connection.id);
            self.report_cut(known, Fault::Stalled, self.holders.get(&known.connection.id)).await;
        }
    }

    /// Sends a keepalive probe, unless the socket's owner has timeouts of its own. Says when.
    fn probe(
        &mut self,
        id: u64,
        socket: &socket2::Socket,
        terms: Keepalive,
        usual: Option<Timeouts>,
    ) -> Option<Time> {
        let (found, at) = (Timeouts::of(socket).ok()?, clock::now());
        if found.are_owners_choice(usual, terms.stall_timeout) {
            return None;
        }
        let own = found.worth_restoring().or_else(|| self.probed.get(&id)?.own);
        keepalive::probe(socket).ok()?;
        self.probed.insert(id, Probed { at, own });
        Some(at)
    }

    async fn abort(&mut self, known: &Known, fault: Fault, holder: Option<&Holder>) {
        match Diag::open(known.namespace).and_then(|diag| diag.destroy(&known.handle)) {
            Ok(()) => self.report_cut(known, fault, holder).await,
            Err(error) if error.kind() == ErrorKind::NotFound || self.has_warned => {}
            Err(error) => {
                self.has_warned = true;
                let message = format!(
                    "connections to a server that does not answer cannot be ended, which takes a kernel with CONFIG_INET_DIAG_DESTROY: {error}"
                );
                self.events.warn(None, message).await;
            }
        }
    }

    async fn report_cut(&self, known: &Known, fault: Fault, holder: Option<&Holder>) {
        let (user, cgroup) = (known.handle.user.into(), known.handle.cgroup);
        let mut process = Process { user, cgroup, ..Process::default() };
        if let Some(Holder { owner, .. }) = holder {
            let command: &mut [u8] = bytemuck::bytes_of_mut(&mut process.command);
            command
                .iter_mut()
                .zip(owner.program.bytes().take(15))
                .for_each(|(to, byte)| *to = byte);
            process.pid = owner.pid.into();
        }
        self.events.send(Event::Cut { connection: known.connection, fault, process }).await;
    }
}
