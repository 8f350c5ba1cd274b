//! The local reverse proxy.
//!
//! The main thread accepts, and deals connections out to workers. A worker is one thread with its
//! own runtime and its own pools of upstream connections, so a healthy request crosses no thread
//! and takes no shared lock.

mod access_log;
mod attempt;
mod blame;
mod choice;
mod client;
mod connection;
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
