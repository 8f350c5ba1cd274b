//! This module keeps one worker's open connections to endpoints, for later requests to use. Each
//! worker has its own pools, so taking a connection needs no lock.

use std::{cell::RefCell, sync::Arc, time::Duration};

use rustc_hash::{FxHashMap, FxHashSet};
use tokio::time::Instant;

use super::connection::{Connection, ConnectionKind};
use crate::{net::Sender, routes::Endpoint};

/// Below the 60 s of most servers and load balancers, so that we are the side that closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_IDLE: usize = 256;

/// An HTTP/1 connection leaves its pool while it is used, and an HTTP/2 connection stays in it.
#[derive(Default)]
pub struct Pools {
    pools: RefCell<FxHashMap<(u64, ConnectionKind), Vec<Connection>>>,
    /// The ids of the connectors in the current config. No request can use another's connections.
    connectors: RefCell<Arc<FxHashSet<u64>>>,
}

impl Pools {
    /// Returns a connection that can carry a request at once, if there is one.
    pub fn take(
        &self,
        endpoint: &Endpoint,
        wanted: ConnectionKind,
        now: Instant,
    ) -> Option<Connection> {
        let mut pools = self.pools.borrow_mut();
        let pool = pools.get_mut(&(endpoint.connector.id, wanted))?;
        // Traffic follows a name, so a connection to an address that it has left is not used again.
        let is_current = |at| !endpoint.state.addresses.has_left(at);
        // The most recently used is the least likely to have been closed.
        for index in (0..pool.len()).rev() {
            let connection = &mut pool[index];
            if connection.sender.is_closed() || !is_current(connection.address) {
                pool.remove(index);
            } else if connection.sender.is_ready()
                && connection.liveness.as_ref().is_none_or(|liveness| liveness.check())
            {
                connection.used = now;
                return connection.share().or_else(|| Some(pool.remove(index)));
            }
        }
        None
    }

    /// Lets other requests use a new HTTP/2 connection at once.
    pub fn offer(&self, connection: &Connection) {
        if let Some(shared) = connection.share() {
            self.add(shared);
        }
    }

    /// Takes back an HTTP/1 connection whose exchange is complete.
    pub fn give_back(&self, connection: Connection) {
        if matches!(connection.sender, Sender::Http1(..)) && !connection.sender.is_closed() {
            self.add(connection);
        }
    }

    fn add(&self, connection: Connection) {
        let mut pools = self.pools.borrow_mut();
        let pool = pools.entry(connection.pool).or_default();
        if pool.len() < MAX_IDLE && self.connectors.borrow().contains(&connection.pool.0) {
            pool.push(connection);
        }
    }

    /// After a timeout the other connections are suspect too. A new one finds a dead host within
    /// `connect_timeout`, where each of these would wait out `timeout`.
    pub fn discard_beside(&self, connection: &Connection) {
        self.pools.borrow_mut().remove(&connection.pool);
    }

    /// Closes the idle connections of every other connector now, and its busy ones as they finish.
    /// Left open, they would count against a server's limit beside those that replace them.
    pub fn keep_only(&self, connectors: Arc<FxHashSet<u64>>) {
        self.pools.borrow_mut().retain(|(connector, _), _| connectors.contains(connector));
        self.connectors.replace(connectors);
    }

    /// Drops the connections that have closed, or have been idle for too long.
    pub fn sweep(&self) {
        self.pools.borrow_mut().retain(|_, pool| {
            pool.retain(|connection| {
                !connection.sender.is_closed() && connection.used.elapsed() < IDLE_TIMEOUT
            });
            !pool.is_empty()
        });
    }
}
