//! The local reverse proxy.
//!
//! The main thread accepts, and deals connections out to workers. A worker is one thread with its
//! own runtime and its own pools of upstream connections, so a request crosses no thread and takes
//! no shared lock.

mod attempt;
mod client;
mod download;
mod forward;
mod headers;
mod outbound;
mod pool;
mod reply;
mod ticket;
mod upload;
mod watchdog;
mod worker;

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    io::Write,
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
pub use headers::rewrite_location;
use tokio::{net::TcpListener, task::spawn_local};
use worker::{Order, Seat, WorkerHandle};

use crate::{
    config::{Config, Limits},
    engine::{Engine, Upstream},
    listen,
    task::Task,
};

/// One proxy port. A reload may hand it to another upstream.
pub struct Port {
    address: SocketAddr,
    upstream: ArcSwap<Upstream>,
}

pub struct Proxy {
    engine: Arc<Engine>,
    ports: HashMap<SocketAddr, (Arc<Port>, Task)>,
    dealer: Rc<Dealer>,
    worker_count: usize,
}

/// Ports that a new config needs, bound but not yet served.
pub struct Bound(HashMap<SocketAddr, TcpListener>);

struct Dealer {
    /// There are none until a port needs them.
    workers: RefCell<Vec<WorkerHandle>>,
    limits: Cell<Limits>,
    dealt: Cell<usize>,
    /// Each open connection holds a clone.
    seats: Seat,
}

impl Proxy {
    pub fn new(engine: Arc<Engine>, worker_count: usize) -> Self {
        let limits = Cell::new(engine.config().limits);
        let dealer = Dealer {
            workers: RefCell::default(),
            limits,
            dealt: Cell::new(0),
            seats: Seat::default(),
        };
        Self { engine, ports: HashMap::new(), dealer: Rc::new(dealer), worker_count }
    }

    /// Does all that can fail about serving `config`, and changes nothing for clients.
    pub fn bind(&self, config: &Config) -> Result<Bound> {
        let mut bound = HashMap::new();
        for upstream in &config.upstreams {
            if let Some(address) =
                upstream.listen.filter(|address| !self.ports.contains_key(address))
            {
                let listener = listen::tcp(address).with_context(|| {
                    format!("upstream {}: cannot listen on {address}", upstream.name)
                })?;
                bound.insert(address, listener);
            }
        }
        let mut workers = self.dealer.workers.borrow_mut();
        while !bound.is_empty() && workers.len() < self.worker_count {
            workers.push(
                WorkerHandle::spawn(self.engine.clone()).context("cannot start a worker thread")?,
            );
        }
        Ok(Bound(bound))
    }

    /// Catches up with the engine's config. Ports that remain keep their connections.
    pub fn serve(&mut self, Bound(mut bound): Bound) {
        self.dealer.limits.set(self.engine.config().limits);
        let mut wanted = HashSet::new();
        for upstream in self.engine.upstreams() {
            let Some(address) = upstream.routing.load().config.listen else { continue };
            wanted.insert(address);
            if let Some(listener) = bound.remove(&address) {
                let port = Arc::new(Port { address, upstream: ArcSwap::new(upstream) });
                let accepting = spawn_local(self.dealer.clone().deal(listener, port.clone()));
                self.ports.insert(address, (port, accepting.into()));
            } else if let Some((port, _)) = self.ports.get(&address) {
                port.upstream.store(upstream);
            }
        }
        self.close(|address| !wanted.contains(address));
    }

    /// Stops accepting, and lets running requests finish.
    fn close(&mut self, unwanted: impl Fn(&SocketAddr) -> bool) {
        for (address, _) in self.ports.extract_if(|address, _| unwanted(address)) {
            self.dealer
                .workers
                .borrow()
                .iter()
                .for_each(|worker| worker.send(Order::Close(address)));
        }
    }

    /// Returns when every connection has ended.
    pub async fn drain(&mut self) {
        self.close(|_| true);
        while self.dealer.seats.taken() > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub fn saw_connection(&self) -> bool {
        self.dealer.dealt.get() > 0
    }
}

impl Dealer {
    async fn deal(self: Rc<Self>, listener: TcpListener, port: Arc<Port>) {
        loop {
            let (stream, peer) = listen::accept(async || listener.accept().await).await;
            let Ok(mut stream) = stream.into_std() else { continue };
            let limits = self.limits.get();
            if self.seats.taken() >= limits.max_connections {
                // It fits an empty socket buffer, so this cannot block.
                _ = stream.write(reply::TOO_MANY_CONNECTIONS);
                continue;
            }
            let workers = self.workers.borrow();
            let turn = self.dealt.replace(self.dealt.get().wrapping_add(1));
            let order = Order::Serve {
                stream,
                peer: peer.ip().to_canonical(),
                port: port.clone(),
                limits,
                seat: self.seats.clone(),
            };
            workers[turn % workers.len()].send(order);
        }
    }
}
