//! The local reverse proxy.
//!
//! A worker is one thread with its own runtime and its own pools of upstream connections, so a
//! healthy request crosses no thread and takes no shared lock. The first worker also accepts.

mod access_log;
mod attempt;
mod blame;
mod choice;
mod client;
mod connection;
mod dealer;
mod deliver;
mod detour;
mod download;
mod exchange;
mod forward;
mod grpc;
mod headers;
mod links;
mod outbound;
mod paths;
mod permit;
mod pool;
mod ports;
mod reply;
mod upload;
mod watchdog;
mod worker;

pub use links::rewrite_location;
pub use ports::{Bound, Proxy};
