//! A circuit breaker for Linux. This is the program's inside, not an interface for others.

mod admin;
mod agent;
mod alarm;
mod api;
pub mod cli;
mod clock;
pub mod config;
mod dns;
mod engine;
mod kernel;
mod listen;
mod logging;
mod pods;
mod probe;
mod proxy;
mod task;
mod transport;
mod watch;

/// For the fuzzer.
#[doc(hidden)]
pub use proxy::rewrite_location;
