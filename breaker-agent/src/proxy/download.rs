//! A response's body on its way to the client. A request is judged when this ends.

use std::{
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use breaker_core::Observation;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use tokio::time::Instant;

use super::{
    blame::Blame,
    client::Serving,
    grpc,
    permit::Permit,
    pool::Link,
    upload::{CLIENT_DELAY, Stage},
};
use crate::{
    net::Failure,
    routes::{Endpoint, InFlight},
};

type Polled = Poll<Option<Result<Frame<Bytes>, Failure>>>;

/// The proxy's own text, or an endpoint's body.
#[derive(Default)]
pub struct Payload {
    text: Option<Bytes>,
    /// A response is moved several times on its way out, so this is boxed.
    relay: Option<Box<Relay>>,
}

impl Payload {
    pub fn own_text(&self) -> Option<&Bytes> {
        self.text.as_ref()
    }

    pub fn endpoint(&self) -> Option<&Endpoint> {
        self.relay.as_ref().map(|relay| &*relay.permit.endpoint)
    }
}

impl From<Bytes> for Payload {
    fn from(text: Bytes) -> Self {
        Self { text: Some(text), relay: None }
    }
}

impl From<Relay> for Payload {
    fn from(relay: Relay) -> Self {
        Self { text: None, relay: Some(Box::new(relay)) }
    }
}

pub struct Download {
    payload: Payload,
    serving: Serving,
    backed_up: bool,
}

impl Download {
    pub fn new(payload: Payload, serving: Serving) -> Self {
        Self { payload, serving, backed_up: false }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let this = self.get_mut();
        if this.backed_up && this.serving.0.activity.is_blocked() {
            return Poll::Pending;
        }
        let poll = match &mut this.payload.relay {
            Some(relay) => relay.poll_frame(cx),
            None => Poll::Ready(this.payload.text.take().map(|text| Ok(Frame::data(text)))),
        };
        this.serving.0.activity.set_backed_up(&mut this.backed_up, poll.is_ready());
        poll
    }

    fn is_end_stream(&self) -> bool {
        self.payload
            .relay
            .as_ref()
            .map_or(self.payload.text.is_none(), |relay| relay.body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.payload.relay {
            Some(relay) => relay.body.size_hint(),
            None => {
                SizeHint::with_exact(self.payload.text.as_ref().map_or(0, |text| text.len() as u64))
            }
        }
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.serving.0.activity.set_backed_up(&mut self.backed_up, false);
    }
}

pub struct Relay {
    body: Incoming,
    /// `None` once the body has ended.
    link: Option<Link>,
    address: SocketAddr,
    permit: Permit,
    /// What to report if the body arrives whole. `None` once something has been reported.
    verdict: Option<Observation>,
    blame: Blame,
    stall_timeout: Option<Duration>,
    waiting: Option<Waiting>,
    /// Servers drop a client that reads slowly, and through us that looks like a broken body.
    client_was_slow: bool,
    _slot: Option<InFlight>,
}

/// For whom, and since when.
#[derive(Clone, Copy)]
enum Waiting {
    Endpoint(Instant),
    Client(Instant),
}

impl Relay {
    pub fn new(
        body: Incoming,
        link: Link,
        permit: Permit,
        verdict: Option<Observation>,
        blame: Blame,
        stall_timeout: Option<Duration>,
        slot: Option<InFlight>,
    ) -> Self {
        let mut relay = Self {
            body,
            address: link.address,
            link: Some(link),
            permit,
            verdict,
            blame,
            stall_timeout,
            waiting: None,
            client_was_slow: false,
            _slot: slot,
        };
        if relay.body.is_end_stream() {
            relay.complete();
        } else if let Some(verdict) = &relay.verdict {
            relay.permit.pass_if_still_streaming(verdict);
        }
        relay
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        if let Some(Waiting::Client(since)) = self.waiting {
            self.client_was_slow |= since.elapsed() >= CLIENT_DELAY;
            self.waiting = None;
        }
        let frame = match Pin::new(&mut self.body).poll_frame(cx) {
            Poll::Ready(frame) => {
                frame.map(|frame| frame.map_err(|error| Failure::of_http(&error)))
            }
            Poll::Pending => Some(Err(ready!(self.poll_stall(cx)))),
        };
        match &frame {
            Some(Ok(frame)) if frame.is_data() && !self.body.is_end_stream() => {
                self.waiting = Some(Waiting::Client(Instant::now()))
            }
            Some(Ok(frame)) => {
                if let (Some(verdict), Some(fault)) =
                    (&mut self.verdict, frame.trailers_ref().and_then(grpc::fault))
                {
                    *verdict = self.blame.of_response(fault);
                }
                self.complete();
            }
            None => self.complete(),
            Some(Err(failure)) => {
                let link = self.link.as_ref().filter(|_| !self.client_was_slow);
                self.break_off(
                    &link.map_or(Observation::Void, |link| self.blame.of_failure(failure, link)),
                );
            }
        }
        Poll::Ready(frame)
    }

    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<Failure> {
        let (Some(limit), Some(link)) = (self.stall_timeout, &mut self.link) else {
            return Poll::Pending;
        };
        let (Waiting::Endpoint(since) | Waiting::Client(since)) =
            self.waiting.get_or_insert_with(|| Waiting::Endpoint(Instant::now()));
        loop {
            ready!(link.timer.poll_until(cx, *since + limit));
            // A server may send its headers early, and then take the whole upload in silence.
            match self
                .blame
                .body
                .as_ref()
                .map(|body| body.progress().1)
                .filter(|moved| moved > since)
            {
                Some(moved) => *since = moved,
                None => return Poll::Ready(Failure::Stalled),
            }
        }
    }

    fn complete(&mut self) {
        if let Some(verdict) = self.verdict.take() {
            self.permit.report(&verdict, Some(self.address));
        }
        if let Some(link) = self.link.take()
            && self.blame.body.as_ref().is_none_or(|body| body.progress().0 == Stage::Done)
        {
            self.permit.worker.pools.give_back(link);
        }
    }

    fn break_off(&mut self, observation: &Observation) {
        self.link = None;
        if self.verdict.take().is_some() {
            self.permit.report(observation, Some(self.address));
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.break_off(&Observation::Void);
    }
}
