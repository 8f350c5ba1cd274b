//! The proxy's listening ports. They follow the config, and deal their connections out to workers.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    io::Write,
    net::SocketAddr,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use socket2::SockRef;
use tokio::{net::TcpListener, task::spawn_local};

use super::{
    client::{Accepted, ConnectionCount, Port},
    reply,
    worker::{Order, WorkerHandle},
};
use crate::{
    config::{Config, Limits, Upstream},
    event::Events,
    net::listen,
    routes::Catalog,
    task::Task,
};

pub struct Proxy {
    events: Events,
    ports: HashMap<Wanted, Open>,
    dealer: Rc<Dealer>,
    worker_count: usize,
}

/// An address as the config has it. Several upstreams may have port 0, so there the name tells them apart.
type Wanted = (SocketAddr, Option<String>);

fn wanted_by(upstream: &Upstream) -> Option<Wanted> {
    upstream.listen.map(|address| (address, (address.port() == 0).then(|| upstream.name.clone())))
}

struct Open {
    port: Arc<Port>,
    listener: Rc<TcpListener>,
    _accepting: Task,
}

/// Ports that a new config needs, bound but not yet served.
pub struct Bound(HashMap<Wanted, (TcpListener, SocketAddr)>);

#[derive(Default)]
struct Dealer {
    /// There are none until a port needs them, and then there are limits too.
    workers: RefCell<Vec<WorkerHandle>>,
    limits: Cell<Option<Limits>>,
    dealt: Cell<usize>,
    connections: ConnectionCount,
}

impl Proxy {
    pub fn new(events: Events, worker_count: usize) -> Self {
        Self { events, ports: HashMap::new(), dealer: Rc::default(), worker_count }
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
            let address = listener.local_addr()?;
            bound.insert(wanted, (listener, address));
        }
        let mut workers = self.dealer.workers.borrow_mut();
        while !bound.is_empty() && workers.len() < self.worker_count {
            let worker = WorkerHandle::spawn(self.events.clone());
            workers.push(worker.context("cannot start a worker thread")?);
        }
        Ok(Bound(bound))
    }

    /// Ports that remain keep their connections.
    pub fn serve(&mut self, catalog: &Catalog, Bound(mut bound): Bound) {
        self.dealer.limits.set(Some(catalog.config.limits));
        let mut kept = HashSet::new();
        for listed in &catalog.listed {
            let Some(wanted) = wanted_by(&listed.config) else {
                listed.upstream.port.store(None);
                continue;
            };
            if let Some((listener, address)) = bound.remove(&wanted) {
                let listener = Rc::new(listener);
                let upstream = ArcSwap::new(listed.upstream.clone());
                let port = Arc::new(Port { address, upstream, is_leaving: false.into() });
                let accepting = self.dealer.clone().accept(listener.clone(), port.clone());
                let open = Open { port, listener, _accepting: spawn_local(accepting).into() };
                self.ports.insert(wanted.clone(), open);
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

    /// Stops accepting, and lets running requests finish.
    fn close(&mut self, unwanted: impl Fn(&Wanted) -> bool) {
        for (_, old) in self.ports.extract_if(|wanted, _| unwanted(wanted)).collect::<Vec<_>>() {
            let address = old.port.address;
            // Closing a listener resets its backlog, whose clients a port that has only moved can serve.
            let heir = self.ports.values().find(|it| it.port.address.port() == address.port());
            while let Some(heir) = heir
                && let Ok((stream, peer)) = SockRef::from(&*old.listener).accept()
                && let (Ok(()), Some(peer)) = (stream.set_nonblocking(true), peer.as_socket())
            {
                self.dealer.deal(stream.into(), peer, &heir.port);
            }
            self.dealer.workers.borrow().iter().for_each(|it| it.send(Order::Close(address)));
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
        self.dealer.dealt.get() > 0
    }
}

impl Dealer {
    async fn accept(self: Rc<Self>, listener: Rc<TcpListener>, port: Arc<Port>) {
        loop {
            let (stream, peer) = listen::accept(async || listener.accept().await).await;
            if let Ok(stream) = stream.into_std() {
                self.deal(stream, peer, &port);
            }
        }
    }

    fn deal(&self, mut stream: std::net::TcpStream, peer: SocketAddr, port: &Arc<Port>) {
        let has_room = |limits: &Limits| self.connections.get() < limits.max_connections;
        let Some(limits) = self.limits.get().filter(has_room) else {
            // It fits an empty socket buffer, so this cannot block.
            _ = stream.write(reply::TOO_MANY_CONNECTIONS);
            return;
        };
        let (peer, counted) = (peer.ip().to_canonical(), self.connections.clone());
        let accepted = Accepted { peer, port: port.clone(), limits, counted };
        let (workers, turn) = (self.workers.borrow(), self.dealt.get());
        self.dealt.set(turn.wrapping_add(1));
        workers[turn % workers.len()].send(Order::Serve(stream, accepted));
    }
}
