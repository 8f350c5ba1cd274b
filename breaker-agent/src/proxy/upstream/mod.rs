//! This part faces the endpoints. It pools connections to them, runs one exchange on one
//! connection, and reports the outcome to the endpoint's circuit. It knows nothing of other
//! endpoints or of retries.

mod blame;
mod connection;
pub mod exchange;
mod liveness;
mod observed;
mod permit;
mod pool;
mod relay;

pub use blame::Blame;
pub use connection::{Connection, ConnectionKind};
pub use observed::ObservedRequest;
pub use permit::{Permit, Worker};
pub use pool::Pools;
pub use relay::Relay;
