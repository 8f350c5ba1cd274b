//! This part faces the clients. It keeps the listening ports in step with the config, spreads
//! accepted connections over the worker threads, and hands each request to `route`.

mod acceptor;
mod ports;
mod response_body;
mod server;
mod watchdog;
mod worker;

pub use ports::{Bound, Proxy};
