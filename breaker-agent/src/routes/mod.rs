//! Upstreams and endpoints as requests meet them.
//!
//! The control loop writes here, and the proxy reads without a lock. All that a request needs to
//! choose its endpoint is one immutable [`Route`], which is swapped whole, so no request can see
//! one config's rotation beside another's endpoints.

mod addresses;
mod catalog;
mod counters;
mod credentials;
mod directory;
mod endpoint;
mod recent_paths;
mod target;
mod upstream;

pub use catalog::{Catalog, Listed};
pub use counters::{Latency, Layer, Stops};
pub use directory::{Directory, ObjectName, OptedIn, Service, ServiceChanges};
pub use endpoint::{Endpoint, EndpointState, Unapplied};
pub use target::{Selection, select};
pub use upstream::{InFlight, Route, Upstream};
