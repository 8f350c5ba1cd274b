//! What enforcing would have done to the calls that are only observed.
//!
//! Each call that a remedy would have struck is followed to its real end. If it failed anyway, the
//! remedy would have saved it the rest of its wait, and if it succeeded, the remedy would have harmed
//! it. This only reads the model's events and plans, and decides nothing about any call.
//!
//! A second model that enforces in the shadow was rejected. It would need the answers to dials that
//! an observing agent must not make. Without those dials the forecast is off by a call or two for
//! each outage, which the test of an observing and an enforcing twin measures.

mod ledger;

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    time::Duration,
};

pub use ledger::{Effect, Ledger, Party, Remedy, Row};

use crate::{
    Connection, Counts, Ending, EndpointId, Enforcement, Event, Handshake, Observation, Plan, Rule,
    Scan, Scope, State, Tables, Target, Time, connection::write_deadline, endpoint_report,
    enforcement, plan::alternatives,
};

/// Calls past this are not followed, and so not counted.
const MAX_FOLLOWED: usize = 16_384;
/// A packet still goes out with a cut, and its answer saves the connection if it comes so soon.
const LAST_ANSWER: Duration = Duration::from_millis(8);
/// Steering would have gone on for so long after the last SYN was lost.
const STEERING_LASTS: Duration = Duration::from_secs(30);
/// The running totals that are read at a time. Each address costs a system call.
const READ_AT_ONCE: usize = 512;

/// Running totals that the proxy keeps for an endpoint's upstream, or the hooks for an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallTotals {
    /// The calls that the model is told of in no other way, those below among them.
    pub calls: u64,
    pub stopped: u64,
    /// SYNs that XDP would have reset. It only forwards them, and never sees how they end.
    pub forwarded: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Forecast {
    ledger: Ledger,
    /// Why each rule last stopped its callers, and when that was planned. It outlasts the trip,
    /// since the calls that it would have stopped may end after it.
    grounds: HashMap<(SocketAddr, Scope), (Time, Grounds)>,
    /// Where an address has equals: when SYNs to it began to be lost, and when the last one was.
    losses: HashMap<(SocketAddr, Scope), (Time, Time)>,
    /// By the connection's id.
    followed: HashMap<u64, Followed>,
    /// The running totals as they were last read, and where the next reading begins.
    totals: BTreeMap<Target, CallTotals>,
    next_read: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Grounds {
    /// An operator has forced it open.
    Hold,
    /// Its callers would go elsewhere: to an equal, or else to a fallback.
    Steered { to_equal: bool },
    /// Handshakes with it were failing, so one that completes proves the rule wrong.
    Handshakes,
    /// It completes handshakes and then fails, so one more handshake proves nothing.
    Answers,
}

/// A call that has not ended yet.
#[derive(Clone, Copy, Debug)]
struct Followed {
    address: SocketAddr,
    remedy: Remedy,
    /// When the remedy would have struck, which may not have come yet.
    struck: Time,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Handshake,
    /// The hooks also report a socket that its program has left, which no scan lists.
    StalledWrite {
        is_scanned: bool,
    },
    /// It waits for an answer. This is when a scan last found it so.
    Unanswered(Time),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    /// It would have been spared a wait of this length.
    Spared(Duration),
    Harmed,
    Unseen,
}

impl Forecast {
    /// The totals so far.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Call it after the layout or a Service has changed.
    pub fn follow_settings(&mut self, tables: &Tables, now: Time) {
        self.ledger.follow_settings(tables, now);
        self.totals.retain(|&target, _| match target {
            Target::Endpoint(id) => tables.endpoint_circuit(id).is_some(),
            Target::Address(_) => true,
        });
    }

    /// Takes in an event, before the tables do.
    pub fn on_event(&mut self, event: &Event, tables: &Tables, plan: &mut Plan, now: Time) {
        match *event {
            Event::HandshakePending(handshake) => self.on_pending(&handshake, tables, now),
            Event::HandshakeEnded { handshake, ending, at, .. } => {
                let is_established = ending == Ending::Established;
                if !is_established && ending != Ending::Void {
                    self.count_call(tables, handshake.address, now);
                }
                self.end(handshake.id, at, is_established.then_some(Fate::Harmed), tables);
            }
            Event::Unrefused { ending: Ending::Void, .. } => {}
            Event::Unrefused { handshake, ending, at } => {
                self.count_call(tables, handshake.address, now);
                let fate = self.on_unrefused(&handshake, ending, at, tables);
                plan.refused_wrongly.extend((fate == Fate::Harmed).then_some(handshake.address));
            }
            Event::Unrejected { endpoint, has_alternative, ref observation, took } => {
                self.on_unrejected(endpoint, has_alternative, observation, took, tables, now);
            }
            Event::Stalled(connection, stall) => {
                if let Some(struck) = write_deadline(&stall, tables.policy(connection.address)) {
                    let stage = Stage::StalledWrite { is_scanned: false };
                    self.follow(connection, Remedy::Cut, struck, stage, tables);
                }
            }
            Event::StallEnded(connection) => {
                self.end(connection.id, now, Some(Fate::Harmed), tables);
            }
            Event::StallClosed(connection) => self.end(connection.id, now, None, tables),
            _ => {}
        }
    }

    /// Takes in a rule that has changed, or with `None` is gone.
    pub fn on_rule(
        &mut self,
        (at, scope): (SocketAddr, Scope),
        rule: Option<Rule>,
        tables: &Tables,
        now: Time,
    ) {
        let Some(rule) = rule else {
            self.grounds.remove(&(at, scope));
            self.losses.remove(&(at, scope));
            if scope == Scope::Shared {
                self.totals.remove(&Target::Address(at));
            }
            return;
        };
        let is_frozen = || tables.health(at, scope).is_some_and(|health| health.is_frozen());
        let grounds = match rule.steer_to {
            _ if rule.open_until.or(rule.held_until).is_none() => return,
            _ if rule.forced => Grounds::Hold,
            Some(other) => {
                Grounds::Steered { to_equal: alternatives(tables, at, now).equals.contains(&other) }
            }
            None if rule.held_until.is_some() && !rule.is_held_for_path => Grounds::Answers,
            None if is_frozen() => Grounds::Answers,
            None => Grounds::Handshakes,
        };
        self.grounds.insert((at, scope), (now, grounds));
    }

    /// A target has gone down by itself.
    pub fn on_outage(&mut self, target: Target, tables: &Tables, now: Time) {
        self.ledger.on_outage(tables, target, now);
    }

    /// Takes in a scan. `overdue` are its connections whose wait for an answer would have been cut.
    pub fn on_scan(
        &mut self,
        scan: &Scan,
        overdue: Vec<Connection>,
        tables: &Tables,
        counts: &impl Counts,
    ) {
        let now = scan.at;
        for connection in overdue {
            self.follow(connection, Remedy::Cut, now, Stage::Unanswered(now), tables);
            if let Some(Followed { stage: Stage::Unanswered(seen), .. }) =
                self.followed.get_mut(&connection.id)
            {
                *seen = now;
            }
        }
        if self.followed.is_empty() {
            return;
        }
        let sockets = scan.sockets.iter().map(|socket| (socket.connection.id, socket));
        let sockets: HashMap<_, _> =
            sockets.filter(|(id, _)| self.followed.contains_key(id)).collect();
        let ended = self.followed.iter_mut().filter_map(|(&id, call)| {
            if let Stage::StalledWrite { is_scanned } = &mut call.stage {
                *is_scanned |= sockets.contains_key(&id);
            }
            let fate = match (call.stage, sockets.get(&id)) {
                (Stage::Handshake, _) if now.since(call.struck) > Handshake::LONGEST => {
                    Fate::Unseen
                }
                (Stage::Unanswered(seen), Some(socket))
                    if seen < now && socket.last_received > Some(call.struck) =>
                {
                    Fate::Harmed
                }
                (Stage::Handshake, _) | (_, Some(_)) => return None,
                (_, None) if !scan.is_complete => return None,
                // A scan misses an answer that comes just before the close. The hooks do not, but
                // they do not say whose answer it was.
                (Stage::Unanswered(seen), None) if counts.last_answer(call.address) > seen => {
                    Fate::Unseen
                }
                (_, None) => return Some((id, None)),
            };
            Some((id, Some(fate)))
        });
        for (id, fate) in ended.collect::<Vec<_>>() {
            self.end(id, now, fate, tables);
        }
    }

    /// Adds what has only been counted since the last reading, for the next few of the targets.
    pub fn count_calls(&mut self, read: impl Fn(Target) -> CallTotals, tables: &Tables, now: Time) {
        let proxies = tables.upstreams.first_endpoints().map(Target::Endpoint);
        let all = proxies.chain(tables.addresses.iter().map(|(at, _)| Target::Address(at)));
        let targets: Vec<_> = all.skip(self.next_read).take(READ_AT_ONCE).collect();
        let is_last = targets.len() < READ_AT_ONCE;
        self.next_read = if is_last { 0 } else { self.next_read + READ_AT_ONCE };
        for target in targets {
            let (total, before) = (read(target), self.totals.get(&target).copied());
            let before = before.unwrap_or_default();
            if total == before {
                continue;
            }
            self.totals.insert(target, total);
            let is_held = matches!(target, Target::Address(at)
                if self.grounds_of(at, Scope::Shared) == Grounds::Hold);
            let Some(row) = self.ledger.row(tables, target, now) else { continue };
            row.calls += total.calls.saturating_sub(before.calls);
            row.stopped += total.stopped.saturating_sub(before.stopped);
            let forwarded = total.forwarded.saturating_sub(before.forwarded);
            if is_held {
                row.held += forwarded;
            } else if forwarded > 0 {
                let effect = row.effects.entry(Remedy::Refuse).or_default();
                effect.calls += forwarded;
                effect.unseen += forwarded;
            }
        }
    }

    fn count_call(&mut self, tables: &Tables, at: SocketAddr, now: Time) {
        self.ledger
            .row(tables, Target::Address(at), now)
            .into_iter()
            .for_each(|row| row.calls += 1);
    }

    /// A handshake has had to send its SYN again, which is when the hooks would cut it.
    fn on_pending(&mut self, handshake: &Handshake, tables: &Tables, now: Time) {
        let Handshake { id, address: at, scope, started, stamp } = *handshake;
        let connection = Connection { id, address: at, scope };
        if enforcement(tables, Target::Address(at), scope) != Enforcement::Observed {
            return;
        }
        let backends = tables.cluster.port(at).map_or(0, |port| port.backends.len());
        if stamp.trial.is_none()
            && (backends > 1 || !alternatives(tables, at, now).equals.is_empty())
        {
            let is_kept =
                self.losses.len() < MAX_FOLLOWED || self.losses.contains_key(&(at, scope));
            let earlier = self.losses.get(&(at, scope));
            let earlier = earlier.filter(|&&(_, last)| now.since(last) < STEERING_LASTS);
            let first = earlier.map_or(now, |&(first, _)| first);
            self.losses.extend(is_kept.then_some(((at, scope), (first, now))));
            if first < started {
                self.follow(connection, Remedy::Steer, started, Stage::Handshake, tables);
            }
        }
        let Some(circuit) = tables.health(at, scope).map(|health| health.circuit()) else { return };
        let is_the_trial = stamp.trial.is_some() && stamp.generation == circuit.generation();
        let mut endpoints = tables.endpoints_at(at).filter_map(|id| tables.endpoint_circuit(id));
        let has_tripped = circuit.opened_at().is_some()
            || (self.grounds_of(at, scope) != Grounds::Hold
                && self.grounds.contains_key(&(at, scope))
                && endpoints.any(|endpoint| endpoint.state(now) == State::Open));
        if has_tripped && !is_the_trial && now.since(started) >= circuit.policy().cut_after() {
            self.follow(connection, Remedy::Cut, now, Stage::Handshake, tables);
        }
    }

    /// The hooks would have refused or steered a handshake at its start, and it has ended `at`.
    fn on_unrefused(
        &mut self,
        handshake: &Handshake,
        ending: Ending,
        at: Time,
        tables: &Tables,
    ) -> Fate {
        let (target, spared) =
            (Target::Address(handshake.address), Fate::Spared(at.since(handshake.started)));
        let grounds = self.grounds_of(handshake.address, handshake.scope);
        let fate = match grounds {
            _ if ending != Ending::Established => spared,
            Grounds::Steered { to_equal: true } => spared,
            Grounds::Steered { to_equal: false } | Grounds::Answers | Grounds::Hold => Fate::Unseen,
            Grounds::Handshakes => Fate::Harmed,
        };
        let remedy = match grounds {
            Grounds::Hold => None,
            Grounds::Steered { .. } => Some(Remedy::Steer),
            Grounds::Handshakes | Grounds::Answers => Some(Remedy::Refuse),
        };
        self.record(target, remedy, fate, tables, at);
        fate
    }

    fn on_unrejected(
        &mut self,
        id: EndpointId,
        has_alternative: bool,
        observation: &Observation,
        took: Duration,
        tables: &Tables,
        now: Time,
    ) {
        let Some(circuit) = tables.endpoint_circuit(id) else { return };
        let is_served = circuit.policy().break_on.is_served(observation);
        let fate = match observation {
            _ if is_served && has_alternative => Fate::Spared(Duration::ZERO),
            _ if is_served => Fate::Harmed,
            Observation::Void | Observation::Success => Fate::Unseen,

            Observation::Fault(_) => Fate::Spared(took),
        };
        let is_held = endpoint_report(tables, id, now).is_some_and(|report| report.forced);
        let remedy = if has_alternative { Remedy::Steer } else { Remedy::Reject };
        self.record(Target::Endpoint(id), (!is_held).then_some(remedy), fate, tables, now);
    }

    /// The later of the caller's own scope's and the shared one's.
    fn grounds_of(&self, at: SocketAddr, scope: Scope) -> Grounds {
        let both = [Scope::Shared, scope].into_iter().filter_map(|it| self.grounds.get(&(at, it)));
        both.max_by_key(|(planned, _)| planned).map_or(Grounds::Handshakes, |&(_, grounds)| grounds)
    }

    /// Begins to follow a call, if it is only observed. The first remedy to strike it counts.
    fn follow(
        &mut self,
        Connection { id, address, scope }: Connection,
        remedy: Remedy,
        struck: Time,
        stage: Stage,
        tables: &Tables,
    ) {
        if self.followed.len() < MAX_FOLLOWED
            && enforcement(tables, Target::Address(address), scope) == Enforcement::Observed
        {
            self.followed.entry(id).or_insert(Followed { address, remedy, struck, stage });
        }
    }

    /// A call has ended `at`. With no `fate` it has failed.
    fn end(&mut self, id: u64, at: Time, fate: Option<Fate>, tables: &Tables) {
        let call = self.followed.remove(&id);
        let call = call.filter(|call| call.stage != Stage::StalledWrite { is_scanned: false });
        let Some(Followed { address, remedy, struck, .. }) = call else { return };
        // A call that is steered loses nothing by it, however it would have ended.
        let fate = fate.filter(|&fate| remedy != Remedy::Steer || fate == Fate::Unseen);
        if at > struck + LAST_ANSWER || (at >= struck && fate.is_none()) {
            let fate = fate.unwrap_or(Fate::Spared(at.since(struck)));
            self.record(Target::Address(address), Some(remedy), fate, tables, at);
        }
    }

    /// With no `remedy`, it is an operator's hold that would have stopped the call.
    fn record(
        &mut self,
        target: Target,
        remedy: Option<Remedy>,
        fate: Fate,
        tables: &Tables,
        now: Time,
    ) {
        let Some(row) = self.ledger.row(tables, target, now) else { return };
        let Some(remedy) = remedy else { return row.held += 1 };
        let effect = row.effects.entry(remedy).or_default();
        effect.calls += 1;
        match fate {
            Fate::Spared(wait) => effect.saved += wait,
            Fate::Harmed => effect.harmed += 1,
            Fate::Unseen => effect.unseen += 1,
        }
    }
}
