//! The real binary on the real kernel. Each test has a network namespace and cgroups of its own.

mod access;
mod callers;
mod circuit;
mod control;
mod dialling;
mod discovery;
mod exec;
mod flows;
mod harm;
mod hellos;
mod holds;
mod hooks;
mod http1;
mod http2;
mod job_limits;
mod learnt_names;
mod limits;
mod max_wait;
mod mirrors;
mod modes;
mod names;
mod other_programs;
mod pods;
mod pools;
mod privileges;
mod probes;
mod protocols;
mod recovery;
mod reload;
mod report_files;
mod reports;
mod retry;
mod rewrite;
mod silence;
mod stalls;
mod steering;
mod tls;
mod troubles;
mod waits;
mod webhook;
mod xdp;

const A: &str = "192.0.2.10:80";
const B: &str = "192.0.2.11:80";
const C: &str = "192.0.2.12:80";

/// A config that discovers. `policy` and `kernel` are more lines for those tables.
fn discovering(policy: &str, kernel: &str) -> String {
    format!("{}[kernel]\ndiscover = true\n{kernel}\n", breaker_tests::Lab::policy(policy))
}

/// The statuses that the proxy answers with, for these paths in turn.
fn statuses(paths: &[&str]) -> Vec<u16> {
    paths.iter().map(|path| breaker_tests::proxy_get(path).status).collect()
}

/// Runs `scenario` in two labs at once, and returns its result with no agent and then with one.
fn alone_and_guarded<T: Send>(
    config: &str,
    scenario: impl Fn(&breaker_tests::Lab) -> T + Sync,
) -> Vec<T> {
    breaker_tests::together(2, |index| {
        let lab = breaker_tests::Lab::new();
        let start = || lab.agent_with(config, breaker_tests::Launch::Root, |_| {});
        let _agent = (index == 1).then(start);
        scenario(&lab)
    })
}
