//! This module holds what a request knows of the connection that it came on: its port, its peer,
//! its limits and its worker. The listener makes one `Client` for each connection, and all requests
//! on it share that.

use std::{
    cell::Cell,
    net::{IpAddr, SocketAddr},
    rc::Rc,
    sync::{Arc, atomic::AtomicBool},
    task::Waker,
};

use arc_swap::ArcSwap;
use hyper::header::HeaderValue;

use super::{activity::Activity, upstream::Worker};
use crate::{config::Limits, routes::Upstream};

/// One proxy port. A reload may hand it to another upstream.
pub struct Port {
    pub address: SocketAddr,
    pub upstream: ArcSwap<Upstream>,
    /// It is about to close, so each client is asked to make its next request on a new connection.
    pub is_leaving: AtomicBool,
}

/// Counts open connections by its clones.
#[derive(Clone, Default)]
pub struct ConnectionCount(Arc<()>);

impl ConnectionCount {
    /// The clones besides this one.
    pub fn get(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

/// A connection on its way from its port to a worker.
pub struct Accepted {
    pub peer: IpAddr,
    pub port: Arc<Port>,
    pub limits: Limits,
    pub counted: ConnectionCount,
}

pub struct Client {
    pub worker: Rc<Worker>,
    pub port: Arc<Port>,
    pub limits: Limits,
    pub ip: IpAddr,
    /// The same, for `X-Forwarded-For`.
    pub peer: HeaderValue,
    pub activity: Activity,
    pub closing: Cell<bool>,
    /// It wakes the task that serves the connection.
    pub waker: Cell<Option<Waker>>,
    _counted: ConnectionCount,
}

impl Client {
    /// Takes over a connection that has reached its worker.
    pub fn new(worker: Rc<Worker>, Accepted { peer, port, limits, counted }: Accepted) -> Self {
        let (ip, peer) = (peer, peer.to_string().parse().expect("an IP address is a valid header"));
        let (activity, closing, waker) = Default::default();
        Self { worker, port, limits, ip, peer, activity, closing, waker, _counted: counted }
    }

    /// Ends the connection once its running requests are done.
    pub fn close(&self) {
        self.closing.set(true);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// A request, from its headers to the end of its response.
pub struct Serving(pub Rc<Client>);

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.activity.end_request();
    }
}
