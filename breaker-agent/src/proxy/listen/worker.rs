//! A worker is one thread of the proxy. It is sent accepted connections and other commands over a
//! channel, and serves each connection in a task of its own.

use std::{cell::RefCell, io, net::TcpStream, rc::Rc, sync::Arc, time::Duration};

use rustc_hash::{FxHashMap, FxHashSet};
use tokio::{sync::mpsc, task::spawn_local};

use super::server;
use crate::{
    bpf::sys,
    event::Events,
    proxy::{
        client::{Accepted, Client, Port},
        upstream::{Pools, Worker},
    },
    task,
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

pub enum Command {
    /// Start a task that brings connections of its own.
    Start(Box<dyn FnOnce(Clients) + Send>),
    Serve(TcpStream, Accepted),
    /// End this port's connections once their requests are done.
    Close(Arc<Port>),
    /// Pool connections for the connectors with these ids, and for no others.
    KeepPools(Arc<FxHashSet<u64>>),
}

/// The thread ends when this is dropped.
pub struct WorkerHandle(mpsc::UnboundedSender<Command>);

impl WorkerHandle {
    /// Starts the thread.
    pub fn spawn(events: Events) -> io::Result<Self> {
        // `limits.max_connections` bounds what is in it.
        let (sender, commands) = mpsc::unbounded_channel();
        task::spawn_thread("proxy", move || Ok(work(events, commands)))?;
        Ok(Self(sender))
    }

    /// Queues a command for the thread.
    pub fn send(&self, command: Command) {
        // The thread outlives this handle.
        _ = self.0.send(command);
    }
}

async fn work(events: Events, mut commands: mpsc::UnboundedReceiver<Command>) {
    let worker = Rc::new(Worker { events, pools: Pools::default() });
    let sweeping = worker.clone();
    spawn_local(async move {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            // By now the connections that the last sweep dropped have freed their buffers.
            sys::release_free_memory();
            sweeping.pools.sweep();
        }
    });
    let clients = Clients { worker, open: Rc::default() };
    while let Some(command) = commands.recv().await {
        match command {
            Command::Start(start) => start(clients.clone()),
            Command::Serve(stream, accepted) => clients.serve(stream, accepted),
            Command::Close(port) => clients.close(&port),
            Command::KeepPools(connectors) => clients.worker.pools.keep_only(connectors),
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
    /// Starts the task that serves this connection.
    pub fn serve(&self, stream: TcpStream, accepted: Accepted) {
        let client = Rc::new(Client::new(self.worker.clone(), accepted));
        let (key, open) = (Rc::as_ptr(&client), self.open.clone());
        open.borrow_mut().insert(key, client.clone());
        spawn_local(async move {
            server::serve(client, stream).await;
            open.borrow_mut().remove(&key);
        });
    }

    fn close(&self, port: &Arc<Port>) {
        let open = self.open.borrow();
        open.values()
            .filter(|client| Arc::ptr_eq(&client.port, port))
            .for_each(|client| client.close());
    }
}
