//! Sockets: listening, dialling, TLS and HTTP handshakes, and whose fault an error is. The proxy,
//! the probes and the rechecks all go through here.

mod connector;
mod dial;
mod dialer;
mod failure;
pub mod listen;
mod metered;
mod name;
mod sender;
mod tls;

pub use connector::Connector;
pub use dial::dial;
pub use dialer::{Dialer, has_route};
pub use failure::Failure;
pub use metered::{Meter, Metered};
pub use name::{Answer, Name};
pub use sender::Sender;
pub use tls::{Purpose, crypto};
