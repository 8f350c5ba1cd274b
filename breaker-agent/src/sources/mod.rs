//! The parts that look at the world and send events: DNS, probes, rechecks, established
//! connections, pods and the config file. None of them decides anything about a circuit.

pub mod connections;
mod dns;
mod file;
mod pods;
mod probes;
mod rechecks;

pub use dns::Dns;
pub use file::FileWatch;
pub use pods::Pods;
pub use probes::Probes;
pub use rechecks::Rechecks;
