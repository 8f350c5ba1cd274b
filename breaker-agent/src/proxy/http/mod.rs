//! This part holds what the proxy knows of HTTP and gRPC messages. Its functions read and rewrite
//! headers and paths, and do no I/O.

pub mod grpc;
pub mod headers;
pub mod locations;
pub mod paths;
