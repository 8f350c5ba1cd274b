//! A circuit breaker for Linux. This is the program's inside, not an interface for others.
//!
//! A module imports only those in the groups below its own, and `tests/imports.rs` keeps it so.
//! `ARCHITECTURE.md` says what each is for.

pub mod cli;

mod agent;

mod control;
mod observe;

mod checks;

mod proxy;
mod sources;

mod event;

mod snapshot;

mod routes;

mod net;

mod bpf;

pub mod config;
mod holds;

mod api;

mod clock;
mod english;
mod logging;
mod task;
mod timer;

/// For the fuzzer.
#[doc(hidden)]
pub use bpf::dns::parse_message;
/// For the fuzzer.
#[doc(hidden)]
pub use proxy::rewrite_location;
