//! The parts that look at the world and send events: DNS, established connections, Kubernetes and
//! the config file. None of them decides anything about a circuit.

pub mod connections;
mod dns;
mod file;
pub mod kubernetes;

pub use dns::Dns;
pub use file::FileWatch;
