//! Real, unmodified programs, as clients of the proxy and of the hooks.

mod grpc;
mod languages;
mod mirrors;
mod pipelines;
mod protocols;
