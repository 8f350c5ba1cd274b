//! The agent's own dials to addresses that are open, or suspected of being down.
//!
//! Without them, recovery waits for a client to come by after the backoff. A recheck is only the
//! first half of a TCP handshake, unless the server has been silent. Then it has to answer.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::SocketAddr,
    time::Duration,
};

use breaker_core::{Answer, Ending, Recheck, Time};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::spawn_local,
    time::Instant,
};

use crate::{
    clock,
    event::{Event, Events},
    net::{Dialer, Failure, client_hello},
    timer::within,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// The least time between any two dials, which makes at most 100 a second.
const SPACING: Duration = Duration::from_millis(10);
/// With many addresses open, each gets this share of a round. It is more than `SPACING`, so that
/// an address that has just opened finds room.
const SHARE: Duration = Duration::from_micros(12_500);
/// A dial outlasts a short `connect_timeout`, so that a slow link is not taken for a dead one. The
/// upper bound limits the sockets that wait at once.
const LIFETIME: (Duration, Duration) = (Duration::from_secs(4), Duration::from_secs(10));
/// An HTTP server answers this without doing any work, and most others with an error or by closing.
const PLAIN_REQUEST: &[u8] = b"OPTIONS * HTTP/1.0\r\nUser-Agent: breaker-agent\r\n\r\n";

pub struct Rechecks {
    dialer: Dialer,
    events: Events,
    /// When each address is next due, and what its dials have to show.
    wanted: HashMap<SocketAddr, (Time, Recheck)>,
    queue: BTreeSet<(Time, SocketAddr)>,
    not_before: Time,
}

impl Rechecks {
    pub fn new(dialer: Dialer, events: Events) -> Self {
        let (wanted, queue, not_before) = Default::default();
        Self { dialer, events, wanted, queue, not_before }
    }

    /// Starts dialling an address at once, or stops with `None`.
    pub fn set(&mut self, address: SocketAddr, recheck: Option<Recheck>) {
        if let Some((due, _)) = self.wanted.remove(&address) {
            self.queue.remove(&(due, address));
        }
        if let Some(recheck) = recheck {
            self.schedule(address, clock::now(), recheck);
        }
    }

    /// Starts the dial that is due, if there is one, and says when the next is.
    pub fn dial_due(&mut self, now: Time) -> Option<Time> {
        if self.next_due()? <= now {
            let (_, address) = self.queue.pop_first()?;
            let (_, recheck) = self.wanted[&address];
            let round = SHARE.saturating_mul(self.wanted.len() as u32).max(INTERVAL);
            let (dialer, events) = (self.dialer.clone(), self.events.clone());
            let gap = match recheck {
                Recheck::Handshake(timeout) => {
                    spawn_local(dial(
                        dialer,
                        address,
                        timeout.clamp(LIFETIME.0, LIFETIME.1),
                        events,
                    ));
                    round
                }
                // One at a time is enough, since a server that wakes answers the one that waits.
                // More would fill its backlog.
                Recheck::Answer { tls, within } => {
                    let lifetime = within.max(LIFETIME.0);
                    spawn_local(ask(dialer, address, tls, lifetime, events));
                    round.max(lifetime)
                }
            };
            self.schedule(address, now + gap, recheck);
            self.not_before = now + SPACING;
        }
        self.next_due()
    }

    fn next_due(&self) -> Option<Time> {
        self.queue.first().map(|&(due, _)| due.max(self.not_before))
    }

    fn schedule(&mut self, address: SocketAddr, due: Time, recheck: Recheck) {
        self.wanted.insert(address, (due, recheck));
        self.queue.insert((due, address));
    }
}

async fn dial(dialer: Dialer, address: SocketAddr, lifetime: Duration, events: Events) {
    let started = Instant::now();
    let ending = ending_of(dialer.half_connect(address), address, lifetime).await;
    events.send(Event::Rechecked { address, ending, took: started.elapsed() }).await;
}

pub(super) async fn ending_of(
    connect: impl Future<Output = io::Result<()>>,
    address: SocketAddr,
    lifetime: Duration,
) -> Ending {
    let result = within(lifetime, connect).await;
    match result.map(|result| result.map_err(|error| Failure::of_connect(&error, address))) {
        Some(Ok(())) => Ending::Established,
        Some(Err(Failure::Refused)) => Ending::Reset,
        Some(Err(Failure::Unreachable(_))) => Ending::IcmpError,
        Some(Err(Failure::ConnectTimeout)) | None => Ending::TimedOut,
        Some(Err(_)) => Ending::Void,
    }
}

async fn ask(dialer: Dialer, address: SocketAddr, tls: bool, lifetime: Duration, events: Events) {
    let mut unless_answered = Answer::NoConnection;
    let exchange = async {
        let connected = dialer.connect(address).await;
        let mut stream = match connected.map_err(|error| Failure::of_connect(&error, address)) {
            Ok(stream) => stream,
            Err(Failure::Refused) => return Answer::Came,
            Err(Failure::Unreachable(_) | Failure::ConnectTimeout) => return Answer::NoConnection,
            Err(_) => return Answer::Void,
        };
        unless_answered = Answer::Missing;
        let request = if tls { client_hello(address.ip()) } else { PLAIN_REQUEST.into() };
        if stream.write_all(&request).await.is_ok() {
            _ = stream.read_u8().await;
        }
        Answer::Came
    };
    let answer = within(lifetime, exchange).await.unwrap_or(unless_answered);
    events.send(Event::Model(breaker_core::Event::Asked { address, answer }, None)).await;
}
