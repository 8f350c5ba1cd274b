//! The sidecar and the chart, on a real one-node cluster.

mod chart;
mod cluster;
mod daemonset;
mod sidecar;
