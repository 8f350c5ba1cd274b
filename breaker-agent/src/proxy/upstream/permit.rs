//! A permit lets one request use one endpoint, and carries its outcome back to the circuit. If the
//! request is a half-open circuit's trial, the permit frees the trial's slot however the request
//! ends.

use std::{
    cell::Cell,
    net::SocketAddr,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use breaker_core::{Event, Member, Observation, Outcome, Pass, Stamp};
use futures_util::future::LocalBoxFuture;
use tokio::task::spawn_local;

use super::{blame::Blame, observed::ObservedRequest, pool::Pools};
use crate::{clock, event::Events, proxy::body::Stage, routes::Endpoint};

/// Requests that are still awaited after their clients hung up, for each endpoint.
const MAX_ORPHANS: usize = 64;
/// A trial that is still streaming this long after good headers has passed.
const STREAMING_TRIAL: Duration = Duration::from_secs(1);
/// A trial that waits for its client, or for a gRPC stream to speak, keeps the slot only this long.
const HELD_UP_TRIAL: Duration = Duration::from_secs(1);

/// What an exchange came to, and the address that it was with.
type Verdict = (Observation, Option<SocketAddr>);

/// What the requests on one thread share.
pub struct Worker {
    pub events: Events,
    pub pools: Pools,
}

#[derive(Clone)]
pub struct Permit {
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
    /// Let by only because enforcement is off.
    ObserveOnly(Rc<ObservedRequest>),
}

/// However its request ends, the slot is given back.
struct Trial {
    events: Events,
    endpoint: Arc<Endpoint>,
    stamp: Cell<Option<Stamp>>,
}

impl Trial {
    fn report(&self, observation: &Observation) {
        if let Some(stamp) = self.stamp.take() {
            send(&self.events, &self.endpoint, stamp, observation);
        }
    }
}

fn send(events: &Events, endpoint: &Endpoint, stamp: Stamp, observation: &Observation) {
    let (observation, successes) = (observation.clone(), endpoint.state.successes());
    events.report(
        endpoint,
        Event::RequestEnded { endpoint: endpoint.id, stamp, observation, successes },
    );
}

impl Drop for Trial {
    fn drop(&mut self) {
        self.report(&Observation::Void);
    }
}

impl Permit {
    /// `None` if another request took the trial slot first. `observed` is asked for only if the
    /// endpoint would have been skipped, were enforcement on.
    pub fn issue(
        worker: &Rc<Worker>,
        Member { endpoint, pass, .. }: &Member<Arc<Endpoint>>,
        observed: impl FnOnce() -> Rc<ObservedRequest>,
    ) -> Option<Self> {
        let kind = match *pass {
            Pass::Free(generation) => Kind::Plain { generation },
            Pass::ObserveOnly => Kind::ObserveOnly(observed()),
            Pass::Trial(slot) => match endpoint.state.claim_trial(slot, clock::now()) {
                Some(stamp) => {
                    let (events, endpoint) = (worker.events.clone(), endpoint.clone());
                    events.report(&endpoint, Event::TrialBegan(endpoint.id, stamp));
                    Kind::Trial(Rc::new(Trial { events, endpoint, stamp: Cell::new(Some(stamp)) }))
                }
                None if slot.enforced => return None,
                None => Kind::ObserveOnly(observed()),
            },
        };
        Some(Self { worker: worker.clone(), endpoint: endpoint.clone(), kind })
    }

    /// Says whether the request is a half-open circuit's trial.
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

    /// Lets another request be the trial if this one tells nothing for the time being. Its own
    /// outcome still counts when it comes.
    pub fn release_trial_if_held_up(&self, blame: &Blame) {
        let Kind::Trial(trial) = &self.kind else { return };
        let (trial, is_call) = (Rc::downgrade(trial), blame.call.is_some());
        let Some(body) = blame.body.as_ref().map(Rc::downgrade) else { return };
        spawn_local(async move {
            loop {
                tokio::time::sleep(HELD_UP_TRIAL).await;
                let Some((trial, body)) = trial.upgrade().zip(body.upgrade()) else { return };
                let Some(stamp) = trial.stamp.get() else { return };
                if is_call || body.progress().0 == Stage::AwaitingClient {
                    return send(&trial.events, &trial.endpoint, stamp, &Observation::Void);
                }
            }
        });
    }

    /// `address` is the one that the outcome came from. Says whether it is a failure of that address
    /// alone, so that another of the same endpoint is worth a try.
    pub fn report(&self, observation: &Observation, address: Option<SocketAddr>) -> bool {
        let endpoint = &*self.endpoint;
        let outcome = endpoint.policy.break_on.judge(observation);
        endpoint.state.outcomes.count(observation);
        let addresses = &endpoint.state.addresses;
        if let Some(address) =
            address.filter(|_| outcome != Outcome::Void && addresses.are_several())
        {
            let failed = outcome == Outcome::Failure;
            if failed || addresses.is_failing(address) {
                self.worker.events.report(endpoint, Event::Served { address, failed });
            }
            if failed && addresses.has_sound_besides(address) {
                return true;
            }
        }
        match (&self.kind, outcome) {
            (Kind::Trial(trial), _) => trial.report(observation),
            (&Kind::Plain { generation }, Outcome::Success) => {
                endpoint.state.count_success(generation)
            }
            (&Kind::Plain { generation }, Outcome::Failure) => {
                send(&self.worker.events, endpoint, Stamp { generation, trial: None }, observation);
            }
            (Kind::ObserveOnly(request), _) => request.on_attempt(observation),
            _ => {}
        }
        false
    }

    /// Awaits `work`. If this is dropped first, so is the work, and `cancelled` says what that means.
    pub async fn end_with_client<T>(
        &self,
        work: impl Future<Output = T>,
        cancelled: impl Fn() -> Verdict,
    ) -> T {
        let mut guard = OnCancel(self, Some(cancelled));
        let result = work.await;
        guard.1 = None;
        result
    }

    /// Awaits `work`. Clients often time out before the proxy does, so if this is dropped first,
    /// the work goes on alone, and `judge` says what it came to.
    pub async fn outlive_client<T: 'static>(
        &self,
        work: LocalBoxFuture<'static, T>,
        judge: fn(T) -> Verdict,
    ) -> T {
        let mut guard = DetachOnDrop { permit: self, work: Some(work), judge };
        let result = guard.work.as_mut().expect("it was just set").await;
        guard.work = None;
        result
    }
}

struct OnCancel<'a, F: Fn() -> Verdict>(&'a Permit, Option<F>);

impl<F: Fn() -> Verdict> Drop for OnCancel<'_, F> {
    fn drop(&mut self) {
        if let Some((observation, address)) = self.1.as_ref().map(|verdict| verdict()) {
            self.0.report(&observation, address);
        }
    }
}

struct DetachOnDrop<'a, T: 'static> {
    permit: &'a Permit,
    work: Option<LocalBoxFuture<'static, T>>,
    judge: fn(T) -> Verdict,
}

impl<T> Drop for DetachOnDrop<'_, T> {
    fn drop(&mut self) {
        let Some(work) = self.work.take() else { return };
        let (permit, judge) = (self.permit.clone(), self.judge);
        let room = permit
            .endpoint
            .state
            .orphans
            .fetch_update(Relaxed, Relaxed, |count| (count < MAX_ORPHANS).then_some(count + 1));
        if room.is_err() {
            permit.report(&Observation::Void, None);
            return;
        }
        spawn_local(async move {
            let (observation, address) = judge(work.await);
            permit.endpoint.state.orphans.fetch_sub(1, Relaxed);
            permit.report(&observation, address);
        });
    }
}
