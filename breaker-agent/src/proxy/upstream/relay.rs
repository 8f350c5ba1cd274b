//! A relay carries a response's body from the endpoint towards the client. When the body ends,
//! breaks or stalls, it reports the request's outcome, and gives a sound connection back to the
//! pool.

use std::{
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use breaker_core::Observation;
use hyper::body::{Body, Bytes, Frame};
use tokio::time::Instant;

use super::{blame::Blame, connection::Connection, permit::Permit};
use crate::{
    net::Failure,
    proxy::{
        body::{CLIENT_DELAY, Download, Stage},
        http::grpc,
    },
    routes::{Endpoint, InFlight},
};

type Polled = Poll<Option<Result<Frame<Bytes>, Failure>>>;

pub struct Relay {
    body: Download,
    /// `None` once the body has ended.
    connection: Option<Connection>,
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
    /// Starts to relay. A body that is empty is judged at once.
    pub fn new(
        body: Download,
        connection: Connection,
        permit: Permit,
        verdict: Option<Observation>,
        blame: Blame,
        stall_timeout: Option<Duration>,
        slot: Option<InFlight>,
    ) -> Self {
        let mut relay = Self {
            body,
            address: connection.address,
            connection: Some(connection),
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

    /// Returns the endpoint that is sending the body.
    pub fn endpoint(&self) -> &Endpoint {
        &self.permit.endpoint
    }

    /// Returns what is left of the body.
    pub fn body(&self) -> &Download {
        &self.body
    }

    /// Returns the next frame, and reports the outcome if the body ends, breaks or stalls.
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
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
                let connection = self.connection.as_ref().filter(|_| !self.client_was_slow);
                self.break_off(&connection.map_or(Observation::Void, |connection| {
                    self.blame.of_failure(failure, connection)
                }));
            }
        }
        Poll::Ready(frame)
    }

    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<Failure> {
        let (Some(limit), Some(connection)) = (self.stall_timeout, &mut self.connection) else {
            return Poll::Pending;
        };
        let (Waiting::Endpoint(since) | Waiting::Client(since)) =
            self.waiting.get_or_insert_with(|| Waiting::Endpoint(Instant::now()));
        loop {
            ready!(connection.timer.poll_until(cx, *since + limit));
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
        if let Some(connection) = self.connection.take()
            && self.blame.body.as_ref().is_none_or(|body| body.progress().0 == Stage::Done)
        {
            self.permit.worker.pools.give_back(connection);
        }
    }

    fn break_off(&mut self, observation: &Observation) {
        self.connection = None;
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
