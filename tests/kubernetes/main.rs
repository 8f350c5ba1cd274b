//! The sidecar, the chart and `kubectl breaker`, on real clusters.

mod annotations;
mod backends;
mod chart;
mod cluster;
mod daemonset;
mod fleet;
mod image_pulls;
mod load;
mod network_policy;
mod node;
mod platforms;
mod rescue;
mod scale;
mod services;
mod sidecar;
mod upgrades;
