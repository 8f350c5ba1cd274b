//! The proxy's listening ports, which follow the config.

use std::{
    collections::{HashMap, HashSet},
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use socket2::Socket;
use tokio::sync::oneshot;

use super::{
    client::Port,
    dealer::{Dealer, Listening},
    worker::WorkerHandle,
};
use crate::{
    config::{Config, Upstream},
    event::Events,
    net::listen,
    routes::Catalog,
};

pub struct Proxy {
    events: Events,
    ports: HashMap<Wanted, Open>,
    dealer: Arc<Dealer>,
    worker_count: usize,
}

/// An address as the config has it. Several upstreams may have port 0, so there the name tells them apart.
type Wanted = (SocketAddr, Option<String>);

fn wanted_by(upstream: &Upstream) -> Option<Wanted> {
    upstream.listen.map(|address| (address, (address.port() == 0).then(|| upstream.name.clone())))
}

struct Open {
    port: Arc<Port>,
    listener: Arc<Socket>,
    /// The port also closes if this is dropped.
    hand_over: oneshot::Sender<Arc<Port>>,
}

/// Ports that a new config needs, bound but not yet served.
pub struct Bound(HashMap<Wanted, (Socket, SocketAddr)>);

impl Proxy {
    pub fn new(events: Events, worker_count: usize) -> Self {
        Self { events, ports: HashMap::new(), dealer: Arc::default(), worker_count }
    }

    /// Does all that can fail about serving `config`, and changes nothing for clients.
    pub fn bind(&self, config: &Config) -> Result<Bound> {
        let mut bound = HashMap::new();
        for upstream in &config.upstreams {
            let Some(wanted @ (address, _)) =
                wanted_by(upstream).filter(|it| !self.ports.contains_key(it))
            else {
                continue;
            };
            let same_port =
                self.ports.values().filter(|it| it.port.address.port() == address.port());
            let replaced: Vec<_> = same_port.map(|open| &*open.listener).collect();
            let listener = listen::tcp(address, &replaced).with_context(|| {
                format!("upstream {}: cannot listen on {address}", upstream.name)
            })?;
            let address = listener.local_addr()?.as_socket().unwrap_or(address);
            bound.insert(wanted, (listener, address));
        }
        if !bound.is_empty() && self.dealer.workers().is_empty() {
            let workers = (0..self.worker_count).map(|_| WorkerHandle::spawn(self.events.clone()));
            let workers = workers.collect::<io::Result<_>>();
            _ = self.dealer.workers.set(workers.context("cannot start a worker thread")?);
        }
        Ok(Bound(bound))
    }

    /// Ports that remain keep their connections.
    pub fn serve(&mut self, catalog: &Catalog, Bound(mut bound): Bound) {
        self.dealer.limits.store(Some(catalog.config.limits.into()));
        let mut kept = HashSet::new();
        for listed in &catalog.listed {
            let Some(wanted) = wanted_by(&listed.config) else {
                listed.upstream.port.store(None);
                continue;
            };
            if let Some((listener, address)) = bound.remove(&wanted) {
                let upstream = ArcSwap::new(listed.upstream.clone());
                let port = Port { address, upstream, is_leaving: false.into() };
                self.ports.insert(wanted.clone(), self.open(listener.into(), port.into()));
                if wanted.0 != address && !catalog.config.is_for_job {
                    tracing::info!("upstream {} listens on {address}", listed.config.name);
                }
            }
            if let Some(open) = self.ports.get(&wanted) {
                open.port.upstream.store(listed.upstream.clone());
                listed.upstream.port.store(Some(open.port.address.into()));
            }
            kept.insert(wanted);
        }
        self.close(|wanted| !kept.contains(wanted));
    }

    fn open(&self, listener: Arc<Socket>, port: Arc<Port>) -> Open {
        let (dealer, (hand_over, closed)) = (self.dealer.clone(), oneshot::channel());
        Listening { dealer, listener: listener.clone(), port: port.clone(), closed }.start();
        Open { port, listener, hand_over }
    }

    /// Stops accepting, and lets running requests finish.
    fn close(&mut self, unwanted: impl Fn(&Wanted) -> bool) {
        for (_, old) in self.ports.extract_if(|wanted, _| unwanted(wanted)).collect::<Vec<_>>() {
            let number = old.port.address.port();
            if let Some(heir) = self.ports.values().find(|it| it.port.address.port() == number) {
                _ = old.hand_over.send(heir.port.clone());
            }
        }
    }

    /// Goes on serving, but keeps no connection past its next request. Closing an idle connection
    /// would race with a request that is on its way.
    pub fn begin_leaving(&self) {
        self.ports.values().for_each(|open| open.port.is_leaving.store(true, Relaxed));
    }

    pub fn has_ports(&self) -> bool {
        !self.ports.is_empty()
    }

    /// Returns when every connection has ended.
    pub async fn drain(&mut self) {
        self.close(|_| true);
        while self.dealer.connections.get() > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub fn saw_connection(&self) -> bool {
        self.dealer.dealt.load(Relaxed) > 0
    }
}
