//! One try at one endpoint, up to its response headers.

use std::{future::poll_fn, pin::pin, rc::Rc, task::Poll, time::Duration};

use breaker_core::Observation;
use hyper::{Request, Response, StatusCode, body::Incoming};
use tokio::time::Instant;

use super::{
    headers,
    outbound::Outbound,
    permit::Permit,
    pool::Link,
    upload::{Progress, Stage, Upload},
};
use crate::net::{Failure, Purpose};

pub struct Answer {
    pub response: Response<Incoming>,
    pub link: Link,
    /// What its headers say.
    pub observation: Observation,
}

/// The outcome is not reported here, unless the client hangs up first.
pub async fn attempt(
    permit: &Permit,
    outbound: &mut Outbound,
    stall_timeout: Duration,
    started: Instant,
) -> Result<Answer, Error> {
    let Permit { worker, endpoint, .. } = permit;
    let purpose = if outbound.upgrade.is_some() { Purpose::Upgrade } else { Purpose::Request };
    // A trial must not wait on a connection from before the outage.
    let mut pooled = (purpose == Purpose::Request && !permit.is_trial())
        .then(|| worker.pools.take(endpoint, started))
        .flatten();
    loop {
        let reused = pooled.is_some();
        let (link, sent) = match pooled.take() {
            Some(link) => (link, started),
            None => {
                let opening =
                    Box::pin(Link::open(worker.events.clone(), endpoint.clone(), purpose));
                let judge = |opened: Result<Link, Failure>| {
                    opened.err().map_or(Observation::Void, |failure| failure.observation())
                };
                let link = permit.outlive_client(opening, judge).await?;
                worker.pools.offer(endpoint, &link);
                (link, Instant::now())
            }
        };
        let request = outbound.request_for(&endpoint.connector, &link.sender)?;
        let timeouts = Timeouts {
            sent,
            progress: outbound.progress.clone(),
            for_endpoint: endpoint.policy.timeout,
            for_client: (!outbound.is_endless()).then_some(stall_timeout),
        };
        let judge = |result: Result<Answer, Error>| {
            result.map_or_else(|error| error.observation(), |answer| answer.observation)
        };
        let mut error = match permit
            .outlive_client(Box::pin(exchange(link, request, reused, timeouts)), judge)
            .await
        {
            Ok(answer) => {
                worker.events.report_reached(endpoint, answer.link.address);
                return Ok(answer);
            }
            Err(error) => error,
        };
        if let Some(request) = error.unsent.take() {
            outbound.take_back(*request);
        }
        if matches!(error.failure, Failure::Timeout) {
            worker.pools.discard(endpoint);
        }
        if !(error.stale && outbound.can_be_sent()) {
            return Err(error);
        }
    }
}

pub struct Error {
    pub failure: Failure,
    /// The connection had been used before, and the server may simply have closed it as idle.
    stale: bool,
    unsent: Option<Box<Request<Upload>>>,
}

impl Error {
    pub fn observation(&self) -> Observation {
        if self.stale { Observation::Void } else { self.failure.observation() }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self { failure, stale: false, unsent: None }
    }
}

/// How long to wait, which depends on who is being waited for.
struct Timeouts {
    sent: Instant,
    progress: Option<Rc<Progress>>,
    for_endpoint: Duration,
    for_client: Option<Duration>,
}

const STALLED_UPLOAD: Failure =
    Failure::Client(StatusCode::REQUEST_TIMEOUT, "the request's body stalled");

impl Timeouts {
    /// When to look again, and what has gone wrong if nothing has moved by then.
    fn deadline(&self) -> (Instant, Option<Failure>) {
        let Some(progress) = &self.progress else {
            return (self.sent + self.for_endpoint, Some(Failure::Timeout));
        };
        let (deadline, failure) = match (progress.get(), self.for_client) {
            ((Stage::AwaitingClient, since), Some(limit)) => (since + limit, Some(STALLED_UPLOAD)),
            ((Stage::AwaitingClient, _), None) => (Instant::now() + self.for_endpoint, None),
            ((_, since), _) => (since + self.for_endpoint, Some(Failure::Timeout)),
        };
        // The upload moves on without waking us, and its next stage may have the shorter limit.
        let look_again =
            Instant::now() + self.for_endpoint.min(self.for_client.unwrap_or(Duration::MAX));
        if look_again < deadline { (look_again, None) } else { (deadline, failure) }
    }

    fn blames_client(&self) -> bool {
        self.progress.as_ref().is_some_and(|progress| progress.blames_client())
    }
}

async fn exchange(
    mut link: Link,
    request: Request<Upload>,
    reused: bool,
    timeouts: Timeouts,
) -> Result<Answer, Error> {
    let mut response = pin!(link.sender.send(request));
    let result = poll_fn(|cx| {
        if let Poll::Ready(result) = response.as_mut().poll(cx) {
            return Poll::Ready(Ok(result));
        }
        loop {
            let (deadline, failure) = timeouts.deadline();
            std::task::ready!(link.timer.poll_until(cx, deadline));
            if let Some(failure) = failure {
                return Poll::Ready(Err(failure));
            }
        }
    })
    .await?;
    match result {
        Ok(response) => {
            let observation = match headers::observe(&response) {
                Observation::Fault(_) if timeouts.blames_client() => Observation::Void,
                observation => observation,
            };
            Ok(Answer { response, link, observation })
        }
        Err(_) if timeouts.blames_client() => {
            Err(Failure::Client(StatusCode::BAD_REQUEST, "the request's body broke off or stalled")
                .into())
        }
        Err(mut error) => {
            let unsent = error.take_message().map(Box::new);
            let failure = Failure::of_http(&error.into_error());
            Err(Error { stale: reused && matches!(failure, Failure::Broken(_)), failure, unsent })
        }
    }
}
