//! The local reverse proxy.
//!
//! The main thread accepts, and deals connections out to workers. A worker is one thread with its
//! own runtime and its own pools of upstream connections, so a healthy request crosses no thread
//! and takes no shared lock.

mod attempt;
mod client;
mod connection;
mod download;
mod forward;
mod headers;
mod outbound;
mod permit;
mod pool;
mod ports;
mod reply;
mod upload;
mod watchdog;
mod worker;

pub use headers::rewrite_location;
pub use ports::{Bound, Proxy};
