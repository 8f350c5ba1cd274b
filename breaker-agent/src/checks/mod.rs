//! The one place where the agent dials for health.
//!
//! `dials` makes the rechecks and rounds that the model plans, and so keeps to its budget. `probes`
//! makes the periodic checks that the user has configured. Whatever only has to connect does so by
//! half a handshake, which the server's program never sees.

mod dials;
mod namespaces;
mod probes;

pub use dials::Checker;
pub use probes::Probes;
