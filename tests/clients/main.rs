//! Real, unmodified programs, as clients of the proxy and of the hooks.

mod databases;
mod grpc;
mod hangs;
mod languages;
mod mirrors;
mod pipelines;
mod protocols;
