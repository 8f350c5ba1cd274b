//! This part streams bodies in both directions. Each keeps just enough of its start that the
//! request can still move to another connection.

mod download;
mod upload;

pub use download::Download;
pub use upload::{BROKEN_UPLOAD, CLIENT_DELAY, RequestBody, Stage, Upload};
