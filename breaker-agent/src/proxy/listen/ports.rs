//! This module keeps the proxy's listening ports in step with the config. A reload first binds
//! every new port, which may fail, and only then changes what is served, so a failed reload changes
//! nothing.

use std::{
    collections::{HashMap, HashSet},
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use rustc_hash::FxHashSet;
use socket2::Socket;
use tokio::sync::oneshot;

use super::{
    acceptor::{Acceptor, Listening},
    worker::{Command, WorkerHandle},
};
use crate::{
    config::{Config, Upstream},
    event::Events,
    net::listen,
    proxy::client::Port,
    routes::Catalog,
};

pub struct Proxy {
    events: Events,
    ports: HashMap<ListenAddress, Open>,
    acceptor: Arc<Acceptor>,
    worker_count: usize,
}

/// An address as the config has it. Several upstreams may have port 0, so there the name tells them apart.
type ListenAddress = (SocketAddr, Option<String>);

fn wanted_by(upstream: &Upstream) -> Option<ListenAddress> {
    upstream.listen.map(|address| (address, (address.port() == 0).then(|| upstream.name.clone())))
}

struct Open {
    port: Arc<Port>,
    listener: Arc<Socket>,
    /// The port also closes if this is dropped.
    hand_over: oneshot::Sender<Arc<Port>>,
}

/// Ports that a new config needs, bound but not yet served.
pub struct Bound(HashMap<ListenAddress, (Socket, SocketAddr)>);

impl Proxy {
    /// Makes a proxy with no ports. Its workers start with the first port.
    pub fn new(events: Events, worker_count: usize) -> Self {
        Self { events, ports: HashMap::new(), acceptor: Arc::default(), worker_count }
    }

    /// Does all that can fail about serving `config`, and changes nothing for clients.
    pub fn bind(&self, config: &Config) -> Result<Bound> {
        let mut bound = HashMap::new();
        for upstream in &config.upstreams {
            let Some(wanted @ (address, _)) =
                wanted_by(upstream).filter(|wanted| !self.ports.contains_key(wanted))
            else {
                continue;
            };
            let same_port =
                self.ports.values().filter(|open| open.port.address.port() == address.port());
            let replaced: Vec<_> = same_port.map(|open| &*open.listener).collect();
            let listener = listen::tcp(address, &replaced).with_context(|| {
                format!("upstream {}: cannot listen on {address}", upstream.name)
            })?;
            let address = listener.local_addr()?.as_socket().unwrap_or(address);
            bound.insert(wanted, (listener, address));
        }
        if !bound.is_empty() && self.acceptor.workers().is_empty() {
            let workers = (0..self.worker_count).map(|_| WorkerHandle::spawn(self.events.clone()));
            let workers = workers.collect::<io::Result<_>>();
            _ = self.acceptor.workers.set(workers.context("cannot start a worker thread")?);
        }
        Ok(Bound(bound))
    }

    /// Opens and closes ports to match the catalog. Ports that remain keep their connections.
    pub fn serve(&mut self, catalog: &Catalog, Bound(mut bound): Bound) {
        self.acceptor.limits.store(Some(catalog.config.limits.into()));
        let proxied = catalog.endpoints().filter(|(listed, _)| listed.config.listen.is_some());
        let connectors: Arc<FxHashSet<_>> =
            Arc::new(proxied.map(|(_, endpoint)| endpoint.connector.id).collect());
        for worker in self.acceptor.workers() {
            worker.send(Command::KeepPools(connectors.clone()));
        }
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
        let (acceptor, (hand_over, closed)) = (self.acceptor.clone(), oneshot::channel());
        Listening { acceptor, listener: listener.clone(), port: port.clone(), closed }.start();
        Open { port, listener, hand_over }
    }

    /// Stops accepting, and lets running requests finish.
    fn close(&mut self, unwanted: impl Fn(&ListenAddress) -> bool) {
        for (_, old) in self.ports.extract_if(|wanted, _| unwanted(wanted)).collect::<Vec<_>>() {
            let number = old.port.address.port();
            if let Some(successor) =
                self.ports.values().find(|open| open.port.address.port() == number)
            {
                _ = old.hand_over.send(successor.port.clone());
            }
        }
    }

    /// Goes on serving, but keeps no connection past its next request. Closing an idle connection
    /// would race with a request that is on its way.
    pub fn begin_leaving(&self) {
        self.ports.values().for_each(|open| open.port.is_leaving.store(true, Relaxed));
    }

    /// Says whether any port is open.
    pub fn has_ports(&self) -> bool {
        !self.ports.is_empty()
    }

    /// Returns when every connection has ended.
    pub async fn drain(&mut self) {
        self.close(|_| true);
        while self.acceptor.connections.get() > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Says whether any client has ever been served.
    pub fn saw_connection(&self) -> bool {
        self.acceptor.accepted.load(Relaxed) > 0
    }
}
