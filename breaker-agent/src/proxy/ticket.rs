//! A request's leave to use an endpoint, and the way its outcome gets back to the circuit.

use std::{
    cell::Cell,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use breaker_core::{Observation, Pass, Stamp};
use futures_util::future::LocalBoxFuture;
use tokio::task::spawn_local;

use super::worker::Worker;
use crate::engine::{Endpoint, Engine, Upstream};

/// Requests that are still awaited after their clients hung up, for each endpoint.
const MAX_ORPHANS: usize = 64;
/// A trial that is still streaming this long after good headers has passed.
const STREAMING_TRIAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Ticket {
    pub worker: Rc<Worker>,
    pub endpoint: Arc<Endpoint>,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    Plain {
        generation: u32,
    },
    Trial(Rc<Trial>),
    /// Let by only because enforcement is off. It has the upstream if it would have got a 503.
    Shadow(Option<Arc<Upstream>>),
}

/// However its request ends, the slot is given back.
struct Trial {
    engine: Arc<Engine>,
    endpoint: Arc<Endpoint>,
    stamp: Cell<Option<Stamp>>,
}

impl Trial {
    fn report(&self, observation: &Observation) {
        if let Some(stamp) = self.stamp.take() {
            self.engine.on_request(&self.endpoint, stamp, observation);
        }
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        self.report(&Observation::Void);
    }
}

impl Ticket {
    /// `None` if another request took the trial slot first.
    pub fn issue(
        worker: &Rc<Worker>,
        endpoint: &Arc<Endpoint>,
        pass: Pass,
        would_reject: Option<&Arc<Upstream>>,
    ) -> Option<Self> {
        let kind = match pass {
            Pass::Free(generation) => Kind::Plain { generation },
            Pass::Shadow => Kind::Shadow(would_reject.cloned()),
            Pass::Trial { enforced } => match worker.engine.admit(endpoint) {
                Some(Stamp { generation, trial: None }) => Kind::Plain { generation },
                Some(stamp) => {
                    let (engine, endpoint) = (worker.engine.clone(), endpoint.clone());
                    Kind::Trial(Rc::new(Trial { engine, endpoint, stamp: Cell::new(Some(stamp)) }))
                }
                None if enforced => return None,
                None => Kind::Shadow(None),
            },
        };
        Some(Self { worker: worker.clone(), endpoint: endpoint.clone(), kind })
    }

    pub fn is_trial(&self) -> bool {
        matches!(self.kind, Kind::Trial(_))
    }

    /// A long download must not keep everyone else out until it ends.
    pub fn pass_if_still_streaming(&self, observation: &Observation) {
        if let Kind::Trial(trial) = &self.kind {
            let (trial, observation) = (Rc::downgrade(trial), observation.clone());
            spawn_local(async move {
                tokio::time::sleep(STREAMING_TRIAL).await;
                trial.upgrade().inspect(|trial| trial.report(&observation));
            });
        }
    }

    pub fn report(&self, observation: &Observation) {
        let endpoint = &*self.endpoint;
        endpoint.live.outcomes.count(observation);
        match (&self.kind, observation) {
            (Kind::Trial(trial), _) => trial.report(observation),
            (&Kind::Plain { generation }, Observation::Success) => {
                endpoint.live.count_success(generation)
            }
            (&Kind::Plain { generation }, Observation::Fault(fault))
                if endpoint.policy.break_on.counts(fault) =>
            {
                self.worker.engine.on_request(
                    endpoint,
                    Stamp { generation, trial: None },
                    observation,
                );
            }
            (Kind::Shadow(Some(upstream)), _) if self.was_served(observation) => {
                upstream.stops.proxy.wrongly.fetch_add(1, Relaxed);
            }
            _ => {}
        }
    }

    /// A 404 is an answer that the client would rather have had than a 503.
    fn was_served(&self, observation: &Observation) -> bool {
        match observation {
            Observation::Success => true,
            Observation::Fault(fault) => {
                fault.status().is_some() && !self.endpoint.policy.break_on.counts(fault)
            }
            Observation::Void => false,
        }
    }

    /// Awaits `work`. Clients often time out before the proxy does, so if this is dropped first,
    /// the work goes on alone, and `judge` says what it came to.
    pub async fn outlive_client<T: 'static>(
        &self,
        work: LocalBoxFuture<'static, T>,
        judge: fn(T) -> Observation,
    ) -> T {
        let mut guard = Adoption { ticket: self, work: Some(work), judge };
        let result = guard.work.as_mut().expect("it was just set").await;
        guard.work = None;
        result
    }
}

struct Adoption<'a, T: 'static> {
    ticket: &'a Ticket,
    work: Option<LocalBoxFuture<'static, T>>,
    judge: fn(T) -> Observation,
}

impl<T> Drop for Adoption<'_, T> {
    fn drop(&mut self) {
        let Some(work) = self.work.take() else { return };
        let (ticket, judge) = (self.ticket.clone(), self.judge);
        let room = ticket
            .endpoint
            .live
            .orphans
            .fetch_update(Relaxed, Relaxed, |count| (count < MAX_ORPHANS).then_some(count + 1));
        if room.is_err() {
            return ticket.report(&Observation::Void);
        }
        spawn_local(async move {
            let observation = judge(work.await);
            ticket.endpoint.live.orphans.fetch_sub(1, Relaxed);
            ticket.report(&observation);
        });
    }
}
