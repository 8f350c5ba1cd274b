//! One worker's connections to endpoints.

use std::{cell::RefCell, net::SocketAddr, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use tokio::time::Instant;

use super::upload::Upload;
use crate::{
    event::Events,
    net::{Failure, Offer, Sender},
    routes::Endpoint,
    timer::PeerTimer,
};

/// Below the 60 s of most servers and load balancers, so that we are the side that closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_IDLE: usize = 256;

/// The kind of connection that a request can use.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Wanted {
    /// `None` if the endpoint has only one.
    pub address: Option<SocketAddr>,
    pub http2: bool,
}

/// The use of a connection for one request.
pub struct Link {
    pub sender: Sender<Upload>,
    pub address: SocketAddr,
    /// The server agreed to no protocol, so HTTP/1.1 is a guess.
    pub guessed: bool,
    pub timer: PeerTimer,
    /// Its connector's id and its kind, which name its pool.
    pool: (u64, Wanted),
    /// When it was last handed out.
    used: Instant,
}

impl Link {
    /// The error has the address if the fault lies with that one.
    pub async fn open(
        events: Events,
        endpoint: Arc<Endpoint>,
        wanted: Wanted,
    ) -> Result<Self, (Failure, Option<SocketAddr>)> {
        let (stream, address) = endpoint.dial(wanted.address).await.map_err(|it| (it, None))?;
        events.report_reached(&endpoint, address);
        let offer = Offer { http2: wanted.http2, verified: true };
        let started = endpoint.connector.handshake(stream, offer, &endpoint.policy).await;
        let (sender, guessed) = started.map_err(|failure| (failure, Some(address)))?;
        let pool =
            (endpoint.connector.id, Wanted { address: wanted.address.map(|_| address), ..wanted });
        Ok(Self {
            sender,
            address,
            guessed,
            timer: PeerTimer::default(),
            pool,
            used: Instant::now(),
        })
    }

    /// Another use of an HTTP/2 connection.
    fn share(&self) -> Option<Self> {
        let Sender::Http2(sender, shared) = &self.sender else { return None };
        let sender = Sender::Http2(sender.clone(), shared.clone());
        Some(Self { sender, timer: PeerTimer::default(), ..*self })
    }
}

/// An HTTP/1 connection leaves its pool while it is used, and an HTTP/2 connection stays in it.
#[derive(Default)]
pub struct Pools(RefCell<FxHashMap<(u64, Wanted), Vec<Link>>>);

impl Pools {
    pub fn take(&self, endpoint: &Endpoint, wanted: Wanted, now: Instant) -> Option<Link> {
        let mut pools = self.0.borrow_mut();
        let pool = pools.get_mut(&(endpoint.connector.id, wanted))?;
        // Traffic follows a name, so a connection to an address that it has left is not used again.
        let is_current = |at| endpoint.connector.balancer.as_ref().is_none_or(|it| it.has(at));
        // The most recently used is the least likely to have been closed.
        for index in (0..pool.len()).rev() {
            let link = &mut pool[index];
            if link.sender.is_closed() || !is_current(link.address) {
                pool.remove(index);
            } else if link.sender.is_ready() {
                link.used = now;
                return link.share().or_else(|| Some(pool.remove(index)));
            }
        }
        None
    }

    /// Lets other requests use a new HTTP/2 connection at once.
    pub fn offer(&self, link: &Link) {
        if let Some(shared) = link.share() {
            self.add(shared);
        }
    }

    /// Takes back an HTTP/1 connection whose exchange is complete.
    pub fn give_back(&self, link: Link) {
        if matches!(link.sender, Sender::Http1(..)) && !link.sender.is_closed() {
            self.add(link);
        }
    }

    fn add(&self, link: Link) {
        let mut pools = self.0.borrow_mut();
        let pool = pools.entry(link.pool).or_default();
        if pool.len() < MAX_IDLE {
            pool.push(link);
        }
    }

    /// After a timeout the other connections are suspect too. A new one finds a dead host within
    /// `connect_timeout`, where each of these would wait out `timeout`.
    pub fn discard_beside(&self, link: &Link) {
        self.0.borrow_mut().remove(&link.pool);
    }

    pub fn sweep(&self) {
        self.0.borrow_mut().retain(|_, pool| {
            pool.retain(|link| !link.sender.is_closed() && link.used.elapsed() < IDLE_TIMEOUT);
            !pool.is_empty()
        });
    }
}
