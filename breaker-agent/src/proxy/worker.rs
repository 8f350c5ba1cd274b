//! One proxy thread.

use std::{
    cell::RefCell,
    io,
    net::{IpAddr, SocketAddr, TcpStream},
    rc::{Rc, Weak},
    sync::Arc,
    time::Duration,
};

use rustc_hash::FxHashMap;
use tokio::{sync::mpsc, task::spawn_local};

use super::{Port, client::Client, pool::Pools};
use crate::{config::Limits, engine::Engine, task};

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// Counts open connections by its clones.
#[derive(Clone, Default)]
pub struct Seat(Arc<()>);

impl Seat {
    /// The clones besides this one.
    pub fn taken(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

pub enum Order {
    Serve {
        stream: TcpStream,
        peer: IpAddr,
        port: Arc<Port>,
        limits: Limits,
        seat: Seat,
    },
    /// End this port's connections once their requests are done.
    Close(SocketAddr),
}

/// The thread ends when this is dropped.
pub struct WorkerHandle(mpsc::UnboundedSender<Order>);

pub struct Worker {
    pub engine: Arc<Engine>,
    pub pools: Pools,
    pub clients: RefCell<FxHashMap<u64, Weak<Client>>>,
}

impl WorkerHandle {
    pub fn spawn(engine: Arc<Engine>) -> io::Result<Self> {
        // Seats bound what is in it.
        let (sender, orders) = mpsc::unbounded_channel();
        let (started, has_started) = std::sync::mpsc::channel();
        std::thread::Builder::new().name("proxy".into()).spawn(move || match task::runtime() {
            Ok(runtime) => {
                _ = started.send(Ok(()));
                runtime.block_on(work(engine, orders));
            }
            Err(error) => _ = started.send(Err(error)),
        })?;
        has_started.recv().map_err(io::Error::other)??;
        Ok(Self(sender))
    }

    pub fn send(&self, order: Order) {
        // The thread outlives this handle.
        _ = self.0.send(order);
    }
}

async fn work(engine: Arc<Engine>, mut orders: mpsc::UnboundedReceiver<Order>) {
    let worker = Rc::new(Worker { engine, pools: Pools::default(), clients: RefCell::default() });
    let sweeping = worker.clone();
    spawn_local(async move {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            sweeping.pools.sweep();
        }
    });
    let mut last_id = 0;
    while let Some(order) = orders.recv().await {
        match order {
            Order::Serve { stream, peer, port, limits, seat } => {
                last_id += 1;
                spawn_local(
                    Client::new(last_id, worker.clone(), peer, port, limits, seat).serve(stream),
                );
            }
            Order::Close(address) => {
                let clients: Vec<_> =
                    worker.clients.borrow().values().filter_map(Weak::upgrade).collect();
                clients
                    .iter()
                    .filter(|client| client.port.address == address)
                    .for_each(|client| client.close());
            }
        }
    }
}
