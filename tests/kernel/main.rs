//! The real binary on the real kernel. Each test has a network namespace and cgroups of its own.

mod access;
mod circuit;
mod control;
mod discovery;
mod exec;
mod hooks;
mod limits;
mod names;
mod pools;
mod privileges;
mod probes;
mod protocols;
mod reload;
mod xdp;

const A: &str = "192.0.2.10:80";
const B: &str = "192.0.2.11:80";
const C: &str = "192.0.2.12:80";

/// The statuses that the proxy answers with, for these paths in turn.
fn statuses(paths: &[&str]) -> Vec<u16> {
    paths.iter().map(|path| breaker_tests::proxy_get(path).status).collect()
}
