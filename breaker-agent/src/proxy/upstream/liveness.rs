//! This module notices an HTTP/2 connection that has died alone, as when a NAT or a balancer has
//! dropped its flow. All of a worker's requests share that connection, so they would all be lost.
//!
//! A connection that stays silent after a request takes no new ones, and gets a PING. Anything that
//! it then reads puts it back in use, so a long poll costs one PING. Nothing here ends a connection:
//! a stream on it outlives a short outage, just as it would without the proxy.

use std::{cell::Cell, rc::Rc, sync::Arc, time::Duration};

use tokio::{
    sync::OnceCell,
    time::{Instant, sleep, sleep_until},
};

use crate::net::{Meter, Pinger, Sender};

/// A wrong suspicion costs only a PING, and perhaps one more connection.
const SUSPECT_AFTER: Duration = Duration::from_millis(500);
/// A gRPC server hangs up on a client that sends more than this many while it has sent nothing.
const PINGS_BETWEEN_RESPONSES: u8 = 2;
const GREETING_POLL: Duration = Duration::from_millis(20);

/// What the requests on one HTTP/2 connection know of whether it still works.
pub struct Liveness {
    meter: Arc<Meter>,
    pinger: Pinger,
    /// It is over once the meter has counted another read.
    silence: Cell<Option<Silence>>,
    pings_left: Cell<u8>,
    /// It is set once a new connection has worked in this one's place.
    pub replaced: OnceCell<()>,
}

/// The time since a request after which nothing has been read.
#[derive(Clone, Copy)]
struct Silence {
    reads: u32,
    since: Instant,
    pinged: Option<Instant>,
}

impl Liveness {
    /// Returns `None` for HTTP/1, where a dead connection costs only its one request.
    pub fn of<B>(sender: &Sender<B>) -> Option<Rc<Self>> {
        let Sender::Http2(_, shared) = sender else { return None };
        Some(Rc::new(Self {
            meter: shared.meter.clone(),
            pinger: shared.pinger.clone(),
            silence: Cell::new(None),
            pings_left: Cell::new(PINGS_BETWEEN_RESPONSES),
            replaced: OnceCell::new(),
        }))
    }

    /// Notes that a request is sent.
    pub fn on_request(&self, now: Instant) {
        let new = Silence { reads: self.meter.reads(), since: now, pinged: None };
        self.silence.set(self.silence().or(Some(new)));
    }

    /// Notes that a response's headers have arrived.
    pub fn on_response(&self) {
        self.pings_left.set(PINGS_BETWEEN_RESPONSES);
    }

    fn silence(&self) -> Option<Silence> {
        self.silence.get().filter(|silence| silence.reads == self.meter.reads())
    }

    /// Says whether nothing has been read since a request was sent.
    pub fn is_silent(&self) -> bool {
        self.silence().is_some()
    }

    /// Says whether the connection may take another request. If not, it is sent a PING.
    pub fn check(&self) -> bool {
        let suspect = self.silence().filter(|silence| silence.since.elapsed() >= SUSPECT_AFTER);
        let Some(silence) = suspect else { return true };
        if silence.pinged.is_none() && self.pings_left.get() > 0 {
            self.pings_left.set(self.pings_left.get() - 1);
            self.silence.set(Some(Silence { pinged: Some(Instant::now()), ..silence }));
            self.pinger.ping();
        }
        false
    }

    /// Returns once a PING has had no answer for `patience`. On a live connection it never does.
    pub async fn ping_unanswered(&self, patience: Duration) {
        while let Some(silence) = self.silence() {
            sleep_until(silence.since + SUSPECT_AFTER).await;
            if self.check() {
                continue;
            }
            let Some(pinged) = self.silence().and_then(|silence| silence.pinged) else { break };
            sleep_until(pinged + patience).await;
            if self.meter.reads() == silence.reads {
                return;
            }
        }
        std::future::pending().await
    }

    /// Returns once the server has sent something. The kernel accepts even for a frozen one.
    pub async fn greeted(&self) {
        while self.meter.reads() == 0 {
            sleep(GREETING_POLL).await;
        }
    }
}
