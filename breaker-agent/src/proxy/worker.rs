//! One proxy thread. It is handed accepted connections, and serves each in a task.

use std::{cell::RefCell, io, net::TcpStream, rc::Rc, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use tokio::{sync::mpsc, task::spawn_local};

use super::{
    client::{Accepted, Client, Port, Worker},
    connection,
    pool::Pools,
};
use crate::{event::Events, task};

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

pub enum Order {
    /// Start a task that brings connections of its own.
    Start(Box<dyn FnOnce(Clients) + Send>),
    Serve(TcpStream, Accepted),
    /// End this port's connections once their requests are done.
    Close(Arc<Port>),
}

/// The thread ends when this is dropped.
pub struct WorkerHandle(mpsc::UnboundedSender<Order>);

impl WorkerHandle {
    pub fn spawn(events: Events) -> io::Result<Self> {
        // `limits.max_connections` bounds what is in it.
        let (sender, orders) = mpsc::unbounded_channel();
        task::spawn_thread("proxy", move || Ok(work(events, orders)))?;
        Ok(Self(sender))
    }

    pub fn send(&self, order: Order) {
        // The thread outlives this handle.
        _ = self.0.send(order);
    }
}

async fn work(events: Events, mut orders: mpsc::UnboundedReceiver<Order>) {
    let worker = Rc::new(Worker { events, pools: Pools::default() });
    let sweeping = worker.clone();
    spawn_local(async move {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            sweeping.pools.sweep();
        }
    });
    let clients = Clients { worker, open: Rc::default() };
    while let Some(order) = orders.recv().await {
        match order {
            Order::Start(start) => start(clients.clone()),
            Order::Serve(stream, accepted) => clients.serve(stream, accepted),
            Order::Close(port) => clients.close(&port),
        }
    }
}

/// The connections that this thread serves.
#[derive(Clone)]
pub struct Clients {
    worker: Rc<Worker>,
    open: Rc<RefCell<FxHashMap<*const Client, Rc<Client>>>>,
}

impl Clients {
    pub fn serve(&self, stream: TcpStream, accepted: Accepted) {
        let client = Rc::new(Client::new(self.worker.clone(), accepted));
        let (key, open) = (Rc::as_ptr(&client), self.open.clone());
        open.borrow_mut().insert(key, client.clone());
        spawn_local(async move {
            connection::serve(client, stream).await;
            open.borrow_mut().remove(&key);
        });
    }

    fn close(&self, port: &Arc<Port>) {
        let open = self.open.borrow();
        open.values().filter(|it| Arc::ptr_eq(&it.port, port)).for_each(|it| it.close());
    }
}
