//! The parts that look at the world and send events: DNS, probes, rechecks, established
//! connections, Kubernetes and the config file. None of them decides anything about a circuit.

mod backends;
pub mod connections;
mod dns;
mod file;
pub mod kubernetes;
mod probes;
mod rechecks;

pub use backends::BackendDials;
pub use dns::Dns;
pub use file::FileWatch;
pub use probes::Probes;
pub use rechecks::Rechecks;
