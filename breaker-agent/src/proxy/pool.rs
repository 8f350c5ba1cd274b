//! One worker's idle connections to endpoints.

use std::{cell::RefCell, net::SocketAddr, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use tokio::time::Instant;

use super::upload::Upload;
use crate::{
    event::Events,
    net::{Failure, Purpose, Sender},
    routes::Endpoint,
    timer::PeerTimer,
};

/// Below the 60 s of most servers and load balancers, so that we are the side that closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_IDLE: usize = 256;

/// The use of a connection for one request.
pub struct Link {
    pub sender: Sender<Upload>,
    pub address: SocketAddr,
    pub timer: PeerTimer,
    /// When it was last handed out.
    used: Instant,
    /// The version of the endpoint's addresses when `address` was last known to be among them.
    version: u32,
}

impl Link {
    pub async fn open(
        events: Events,
        endpoint: Arc<Endpoint>,
        purpose: Purpose,
    ) -> Result<Self, Failure> {
        let version = endpoint.connector.addresses_version();
        let (stream, address) = endpoint.dial().await?;
        events.report_reached(&endpoint, address);
        let sender =
            endpoint.connector.handshake(stream, purpose, endpoint.policy.connect_timeout).await?;
        Ok(Self { sender, address, timer: PeerTimer::default(), used: Instant::now(), version })
    }

    /// Traffic follows a name, so a connection to an address that it has left is not used again.
    fn is_current(&mut self, endpoint: &Endpoint) -> bool {
        let version = endpoint.connector.addresses_version();
        std::mem::replace(&mut self.version, version) == version
            || endpoint.connector.addresses().contains(&self.address)
    }

    /// Another use of an HTTP/2 connection.
    fn share(&self) -> Option<Self> {
        let Sender::Http2(sender) = &self.sender else { return None };
        Some(Self { sender: Sender::Http2(sender.clone()), timer: PeerTimer::default(), ..*self })
    }
}

/// By connector. An HTTP/2 connection stays in its pool while it is used.
#[derive(Default)]
pub struct Pools(RefCell<FxHashMap<u64, Vec<Link>>>);

impl Pools {
    pub fn take(&self, endpoint: &Endpoint, now: Instant) -> Option<Link> {
        let mut pools = self.0.borrow_mut();
        let pool = pools.get_mut(&endpoint.connector.id)?;
        // The most recently used is the least likely to have been closed.
        while let Some(mut link) = pool.pop() {
            if link.sender.is_ready() && link.is_current(endpoint) {
                link.used = now;
                pool.extend(link.share());
                return Some(link);
            }
        }
        None
    }

    /// Lets other requests use a new HTTP/2 connection at once.
    pub fn offer(&self, endpoint: &Endpoint, link: &Link) {
        if let Some(shared) = link.share() {
            self.0.borrow_mut().insert(endpoint.connector.id, vec![shared]);
        }
    }

    /// Takes back an HTTP/1 connection whose exchange is complete.
    pub fn give_back(&self, endpoint: &Endpoint, link: Link) {
        if matches!(link.sender, Sender::Http1(..)) && !link.sender.is_closed() {
            let mut pools = self.0.borrow_mut();
            let pool = pools.entry(endpoint.connector.id).or_default();
            if pool.len() < MAX_IDLE {
                pool.push(link);
            }
        }
    }

    /// After a timeout the other connections are suspect too. A new one finds a dead host within
    /// `connect_timeout`, where each of these would wait out `timeout`.
    pub fn discard(&self, endpoint: &Endpoint) {
        self.0.borrow_mut().remove(&endpoint.connector.id);
    }

    pub fn sweep(&self) {
        self.0.borrow_mut().retain(|_, pool| {
            pool.retain(|link| !link.sender.is_closed() && link.used.elapsed() < IDLE_TIMEOUT);
            !pool.is_empty()
        });
    }
}
