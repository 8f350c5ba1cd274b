//! The one place where the agent dials for health.
//!
//! `dials` makes the rechecks that the model plans, and so keeps to its budget. `probes`
//! makes the periodic checks that the user has configured. Whatever only has to connect does so by
//! half a handshake, which the server's program never sees. `traces` sends nothing, and finds out
//! from conntrack which backend of a Service is in trouble.

mod conntrack;
mod dials;
mod namespaces;
mod probes;
mod traces;

pub use dials::Checker;
pub use probes::Probes;
