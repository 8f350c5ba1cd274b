//! The admin port and the control socket: status, metrics, events, the dashboard and commands.
//! The webhook is here too, as one more reader of the events.
//!
//! They have a thread to themselves and work from snapshots, so no reader, however slow or greedy,
//! can hold up the control loop or the proxy. Both serve the same routes, and differ in who may do
//! what.

mod access;
mod alerts;
mod callers;
mod commands;
mod dashboard;
mod down;
mod explain;
mod failures;
mod metrics;
mod overview;
mod renderings;
mod router;
mod safety;
mod scrape;
mod server;
mod socket;
mod state_file;
mod status;
mod users;
mod waits;
mod webhook;

pub use failures::findings;
pub use router::{Reload, Shared};
pub use server::Listeners;
pub use socket::SocketFile;
pub use state_file::{SaveOnDrop, StateFile};
pub use webhook::{FlushOnDrop, Webhook};
