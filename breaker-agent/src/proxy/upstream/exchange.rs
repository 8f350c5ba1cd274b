//! An exchange sends one request on one connection, and waits for the response's headers. It
//! returns them with what they say of the endpoint, or else the failure and whether another
//! connection may do better.

use std::{
    future::{pending, poll_fn},
    net::SocketAddr,
    pin::pin,
    task::Poll,
    time::Duration,
};

use breaker_core::{Fault, Observation};
use hyper::{Request, Response, StatusCode, body::Body};
use tokio::time::Instant;

use super::{
    blame::Blame,
    connection::{Connection, ConnectionKind},
    liveness::Liveness,
    permit::Permit,
};
use crate::{
    net::{Drain, Failure, Sender},
    proxy::{
        body::{BROKEN_UPLOAD, Download, Stage, Upload},
        http::headers,
    },
    timer::within,
};

const STALLED_UPLOAD: Failure =
    Failure::Client(StatusCode::REQUEST_TIMEOUT, "the request's body stalled");
/// A body of unknown length may be a stream that is rightly quiet, and its client wants the headers.
const STREAM_READ_AHEAD: Duration = Duration::from_millis(250);
const SLOW: Observation = Observation::Fault(Fault::Slow);

/// A response whose headers have arrived.
pub struct ReceivedResponse {
    pub response: Response<Download>,
    pub connection: Connection,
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
    /// The connection has died, and the pool has one that works in its place.
    Replaced,
    /// The server has certainly not acted on the request.
    Unseen,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self { observation: failure.observation(), failure, address: None, resend: Resend::No }
    }
}

/// What an exchange needs to know besides its request and its connection.
pub struct Exchange {
    pub permit: Permit,
    pub blame: Blame,
    pub sent: Instant,
    pub reused: bool,
    /// How long the client may keep its upload waiting. `None` for a stream.
    pub stall_timeout: Option<Duration>,
    /// Sending the request twice does no harm.
    pub is_repeatable: bool,
    /// The request can still go elsewhere if the response breaks before its first byte of body.
    pub awaits_body: bool,
}

impl Exchange {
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

    fn judge(&self, response: &Response<Download>, drained: Instant) -> Observation {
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

    /// Waits for the start of the body. A response whose promised body does not begin within
    /// `timeout` is returned as a failure, so that it is delivered only if no other endpoint answers.
    async fn await_body(&self, mut received: ReceivedResponse) -> Result<ReceivedResponse, Error> {
        let body = received.response.body_mut();
        let has_length = body.size_hint().exact().is_some();
        let limit =
            if has_length { self.permit.endpoint.policy.timeout } else { STREAM_READ_AHEAD };
        match within(limit, body.read_ahead()).await {
            Some(Err(error)) => {
                let failure = Failure::of_http(&error);
                let observation = self.blame.of_failure(&failure, &received.connection);
                let address = Some(received.connection.address);
                return Err(Error { failure, observation, address, resend: Resend::No });
            }
            None if has_length => received.observation = Failure::Stalled.observation(),
            _ => {}
        }
        Ok(received)
    }

    /// Returns once the request's HTTP/2 connection has left a PING unanswered while a new one works.
    /// If the whole endpoint is away, the request goes on waiting, since it may come back in time.
    async fn until_replaced(&self, liveness: Option<&Liveness>, kind: ConnectionKind) {
        let Some(liveness) = liveness else { return pending().await };
        let Permit { worker, endpoint, .. } = &self.permit;
        let patience = endpoint.policy.connect_timeout;
        liveness.ping_unanswered(patience).await;
        let redial = async || {
            let opened = Connection::open(worker.events.clone(), endpoint.clone(), kind).await;
            let connection = opened.map_err(drop)?;
            within(patience, connection.liveness.as_ref().ok_or(())?.greeted()).await.ok_or(())?;
            worker.pools.offer(&connection);
            Ok::<_, ()>(())
        };
        let is_replaced =
            self.is_repeatable && Box::pin(liveness.replaced.get_or_try_init(redial)).await.is_ok();
        if !is_replaced || !liveness.is_silent() {
            pending().await
        }
    }
}

/// Sends the request, and waits for the response to begin.
pub async fn run(
    mut connection: Connection,
    request: Request<Upload>,
    exchange: Exchange,
) -> Result<ReceivedResponse, Error> {
    let (Permit { worker, endpoint, .. }, blame) = (&exchange.permit, &exchange.blame);
    // In HTTP/2 the pool holds the connection too.
    let was_idle = exchange.reused && connection.sender.other_users() <= 1;
    let (liveness, kind) = (connection.liveness.clone(), connection.pool.1);
    liveness.as_ref().inspect(|liveness| liveness.on_request(exchange.sent));
    let mut response = pin!(connection.sender.send(request));
    let (mut drain, mut planned) = (Drain::new(exchange.sent), None);
    let waiting = poll_fn(|cx| {
        // A gRPC stream may rightly be quiet before its headers, so only its client's deadline ends it.
        let poll = response.as_mut().poll(cx);
        if poll.is_ready() || blame.call.is_some() {
            return poll.map(Ok);
        }
        loop {
            let deadline = *planned.get_or_insert_with(|| exchange.deadline(drain.moved()).0);
            std::task::ready!(connection.timer.poll_until(cx, deadline));
            if let Sender::Http1(_, meter) = &connection.sender {
                drain.sample(meter);
            }
            match exchange.deadline(drain.moved()) {
                (due, Some(failure)) if due <= deadline => return Poll::Ready(Err(failure)),
                (next, _) => planned = Some(next),
            }
        }
    });
    let result = tokio::select! {
        biased;
        result = waiting => result,
        () = exchange.until_replaced(liveness.as_deref(), kind) => {
            Err(Failure::Broken("it did not answer a PING".into()))
        }
    };
    let (failure, resend) = match result {
        Ok(Ok(response)) => {
            worker.events.report_reached(endpoint, connection.address);
            liveness.inspect(|liveness| liveness.on_response());
            let response = response.map(Download::from);
            let observation = exchange.judge(&response, drain.moved());
            let awaits_body = exchange.awaits_body
                && response.status().is_success()
                && !response.body().is_end_stream()
                && !headers::is_endless(response.headers());
            let received = ReceivedResponse { response, connection, observation };
            return if awaits_body {
                Box::pin(exchange.await_body(received)).await
            } else {
                Ok(received)
            };
        }
        Ok(Err(_)) if blame.is_clients() && blame.call.is_none() => (BROKEN_UPLOAD, Resend::No),
        Ok(Err(mut error)) => {
            let is_http2 = matches!(connection.sender, Sender::Http2(..));
            let (unsent, error) = (error.take_message().is_some(), error.into_error());
            let failure = connection.sender.meter().failure(&error);
            let resend = match failure {
                Failure::TurnedAway => Resend::Unseen,
                // In HTTP/2, hyper cancels only a request whose stream never opened.
                Failure::Broken(_) if unsent || (is_http2 && error.is_canceled()) => Resend::Unseen,
                Failure::Broken(_) if exchange.reused => Resend::IfHarmless,
                _ => Resend::No,
            };
            (failure, resend)
        }
        Err(failure @ Failure::Broken(_)) => (failure, Resend::Replaced),
        Err(failure) => (failure, Resend::No),
    };
    if matches!(failure, Failure::Timeout) {
        worker.pools.discard_beside(&connection);
    }
    let is_stale = resend == Resend::IfHarmless && was_idle && connection.sender.other_users() <= 1;
    let observation = if is_stale || resend >= Resend::Replaced {
        if let Sender::Http2(_, shared) = &connection.sender {
            shared.retired.set(true);
        }
        Observation::Void
    } else {
        blame.of_failure(&failure, &connection)
    };
    Err(Error { failure, observation, address: Some(connection.address), resend })
}
