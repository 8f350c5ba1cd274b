//! Sockets: listening, dialling, TLS and HTTP handshakes, and whose fault an error is. The proxy,
//! the probes and the rechecks all go through here.

mod connector;
mod dial;
mod dialer;
mod failure;
mod gather;
pub mod listen;
mod metered;
mod name;
pub mod netlink;
mod ping;
mod post;
mod read_ahead;
mod sender;
mod tls;
mod tunnel;
mod verify;

pub use connector::Connector;
pub use dial::in_order;
pub use dialer::{Dialer, has_route, inside, route_to, source_towards};
pub use failure::Failure;
pub use metered::{Drain, Meter, Metered, Peer};
pub use name::{Answer, Name};
pub use ping::Pinger;
pub use post::{AGENT, get, post};
pub use sender::Sender;
pub use tls::Offer;
