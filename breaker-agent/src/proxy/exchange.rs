//! Sends one request on one connection, and waits for the response's headers.

use std::{future::poll_fn, net::SocketAddr, pin::pin, task::Poll, time::Duration};

use breaker_core::{Fault, Observation};
use hyper::{Request, Response, StatusCode, body::Incoming};
use tokio::time::Instant;

use super::{
    blame::Blame,
    headers,
    permit::Permit,
    pool::Link,
    upload::{BROKEN_UPLOAD, Stage, Upload},
};
use crate::net::{Drain, Failure, Sender};

const STALLED_UPLOAD: Failure =
    Failure::Client(StatusCode::REQUEST_TIMEOUT, "the request's body stalled");
const SLOW: Observation = Observation::Fault(Fault::Slow);

pub struct Answer {
    pub response: Response<Incoming>,
    pub link: Link,
    /// What its headers say.
    pub observation: Observation,
}

pub struct Error {
    pub failure: Failure,
    /// How much of that is held against the endpoint.
    pub observation: Observation,
    /// The endpoint's address, if the fault lies with that one.
    pub address: Option<SocketAddr>,
    pub resend: Resend,
}

/// Whether another connection to the same endpoint may do better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resend {
    No,
    /// The server may have closed the connection as idle, just as it was used again.
    IfHarmless,
    /// The server has certainly not acted on the request.
    Unseen,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self { observation: failure.observation(), failure, address: None, resend: Resend::No }
    }
}

pub struct Terms {
    pub permit: Permit,
    pub blame: Blame,
    pub sent: Instant,
    pub reused: bool,
    /// How long the client may keep its upload waiting. `None` for a stream.
    pub stall_timeout: Option<Duration>,
}

impl Terms {
    /// When to look again, and what has gone wrong if nothing has moved by then. Which limit applies
    /// depends on who is being waited for. `drained` is when the endpoint last took queued bytes.
    fn deadline(&self, drained: Instant) -> (Instant, Option<Failure>) {
        let timeout = self.permit.endpoint.policy.timeout;
        let Some(body) = &self.blame.body else {
            return (self.sent + timeout, Some(Failure::Timeout));
        };
        let (deadline, failure) = match (body.progress(), self.stall_timeout) {
            ((Stage::AwaitingClient, since), Some(limit)) => (since + limit, Some(STALLED_UPLOAD)),
            ((Stage::AwaitingClient, _), None) => (Instant::now() + timeout, None),
            ((_, since), _) => (since.max(drained) + timeout, Some(Failure::Timeout)),
        };
        // The upload moves on without waking us, and its next stage may have the shorter limit.
        let look_again = Instant::now() + timeout.min(self.stall_timeout.unwrap_or(timeout)) / 4;
        if look_again < deadline { (look_again, None) } else { (deadline, failure) }
    }

    fn judge(&self, response: &Response<Incoming>, drained: Instant) -> Observation {
        let observation = self.blame.of_response(headers::observe(response));
        let Some(limit) = self.permit.endpoint.policy.slow_call else { return observation };
        let waited = match self.blame.body.as_ref().map(|body| body.progress()) {
            None => self.sent.elapsed(),
            Some((Stage::Done, since)) => since.max(drained).elapsed(),
            Some(_) => Duration::ZERO,
        };
        let may_be_quiet = self.blame.call.is_some() || headers::is_endless(response.headers());
        if observation == Observation::Success && waited > limit && !may_be_quiet {
            SLOW
        } else {
            observation
        }
    }
}

pub async fn run(mut link: Link, request: Request<Upload>, terms: Terms) -> Result<Answer, Error> {
    let (Permit { worker, endpoint, .. }, blame) = (&terms.permit, &terms.blame);
    // In HTTP/2 the pool holds the connection too.
    let was_idle = terms.reused && link.sender.other_users() <= 1;
    let mut response = pin!(link.sender.send(request));
    let (mut drain, mut planned) = (Drain::new(terms.sent), None);
    let result = poll_fn(|cx| {
        // A gRPC stream may rightly be quiet before its headers, so only its client's deadline ends it.
        let poll = response.as_mut().poll(cx);
        if poll.is_ready() || blame.call.is_some() {
            return poll.map(Ok);
        }
        loop {
            let deadline = *planned.get_or_insert_with(|| terms.deadline(drain.moved()).0);
            std::task::ready!(link.timer.poll_until(cx, deadline));
            if let Sender::Http1(_, meter) = &link.sender {
                drain.sample(meter);
            }
            match terms.deadline(drain.moved()) {
                (due, Some(failure)) if due <= deadline => return Poll::Ready(Err(failure)),
                (next, _) => planned = Some(next),
            }
        }
    })
    .await;
    let (failure, resend) = match result {
        Ok(Ok(response)) => {
            worker.events.report_reached(endpoint, link.address);
            let observation = terms.judge(&response, drain.moved());
            return Ok(Answer { response, link, observation });
        }
        Ok(Err(_)) if blame.is_clients() && blame.call.is_none() => (BROKEN_UPLOAD, Resend::No),
        Ok(Err(mut error)) => {
            let is_http2 = matches!(link.sender, Sender::Http2(..));
            let (unsent, error) = (error.take_message().is_some(), error.into_error());
            let failure = link.sender.meter().failure(&error);
            let resend = match failure {
                Failure::TurnedAway => Resend::Unseen,
                // In HTTP/2, hyper cancels only a request whose stream never opened.
                Failure::Broken(_) if unsent || (is_http2 && error.is_canceled()) => Resend::Unseen,
                Failure::Broken(_) if terms.reused => Resend::IfHarmless,
                _ => Resend::No,
            };
            (failure, resend)
        }
        Err(failure) => (failure, Resend::No),
    };
    if matches!(failure, Failure::Timeout) {
        worker.pools.discard_beside(&link);
    }
    let is_stale = resend == Resend::IfHarmless && was_idle && link.sender.other_users() <= 1;
    let observation = if is_stale || resend == Resend::Unseen {
        if let Sender::Http2(_, shared) = &link.sender {
            shared.retired.set(true);
        }
        Observation::Void
    } else {
        blame.of_failure(&failure, &link)
    };
    Err(Error { failure, observation, address: Some(link.address), resend })
}
