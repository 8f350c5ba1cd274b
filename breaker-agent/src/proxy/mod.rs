//! This is the local reverse proxy. It is handed the catalog of upstreams, serves their ports, and
//! reports each failure to the control loop as an event.
//!
//! A worker is one thread with its own runtime and its own pools of upstream connections, so a
//! healthy request crosses no thread and takes no shared lock. A request passes through the parts
//! from top to bottom, and each part imports only from those below it.
//!
//! | Part | Job |
//! |---|---|
//! | `listen` | accepts clients' connections, and serves HTTP on them |
//! | `route` | chooses a request's endpoint, and moves it to another after a failure |
//! | `client`, `activity` | hold what a request knows of the connection that it came on |
//! | `upstream` | pools connections to endpoints, runs one exchange, and judges it |
//! | `body`, `http` | stream bodies, and rewrite headers and paths |

mod activity;
mod body;
mod client;
mod http;
mod listen;
mod route;
mod upstream;

pub use http::locations::rewrite_location;
pub use listen::{Bound, Proxy};
