//! One proxy thread. It is handed accepted connections, and serves each in a task.

use std::{
    cell::RefCell,
    collections::HashMap,
    io,
    net::{SocketAddr, TcpStream},
    rc::Rc,
    time::Duration,
};

use tokio::{sync::mpsc, task::spawn_local};

use super::{
    client::{Accepted, Client, Worker},
    connection,
    pool::Pools,
};
use crate::{event::Events, task};

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

pub enum Order {
    Serve(TcpStream, Accepted),
    /// End this port's connections once their requests are done.
    Close(SocketAddr),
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
    let clients = Rc::new(RefCell::new(HashMap::new()));
    while let Some(order) = orders.recv().await {
        match order {
            Order::Serve(stream, accepted) => {
                let client = Rc::new(Client::new(worker.clone(), accepted));
                let (key, clients) = (Rc::as_ptr(&client), clients.clone());
                clients.borrow_mut().insert(key, client.clone());
                spawn_local(async move {
                    connection::serve(client, stream).await;
                    clients.borrow_mut().remove(&key);
                });
            }
            Order::Close(address) => {
                let clients = clients.borrow();
                clients.values().filter(|it| it.port.address == address).for_each(|it| it.close());
            }
        }
    }
}
