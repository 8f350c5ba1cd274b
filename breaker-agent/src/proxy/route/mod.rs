//! This part decides where a request goes. It is handed a client's request, tries one endpoint
//! after another for as long as that is safe, and returns an endpoint's response or one of the
//! proxy's own.

mod access_log;
mod attempt;
mod choice;
mod deliver;

mod forward;
mod outbound;
mod payload;
mod reply;

pub use forward::forward;
pub use payload::Payload;
pub use reply::TOO_MANY_CONNECTIONS;
