//! `--retry`: whether a failed run is worth another, and when.
//!
//! Only an outage earns one. The agent of the failed run has ended by then, so the checks here are
//! neither refused nor counted, and the next run starts with every circuit closed.

use std::{net::SocketAddr, os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use breaker_core::Policy;
use futures_util::future::join_all;
use nix::sys::signal::Signal::{self, SIGABRT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSEGV, SIGTERM};
use tokio::{
    net::lookup_host,
    time::{sleep, timeout},
};

use super::mirrors::{Choice, Chooser, MirrorList};
use crate::{api::FailedUpstream, net::Dialer};

/// A shell passes on the death of its child as 128 plus the signal. Other statuses above 128 are
/// programs' own: npm makes one from the errno of a failed connect.
const FATAL_SIGNALS: [Signal; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGKILL, SIGSEGV, SIGTERM];
/// The wait before the first check. It doubles with each one.
const FIRST_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(8);

/// Whether the command failed of its own accord, and was not ended by a signal.
pub fn failed_by_itself(status: ExitStatus) -> bool {
    let is_a_shells = |code| FATAL_SIGNALS.iter().any(|&signal| code == 128 + signal as i32);
    !status.success() && status.signal().is_none() && !status.code().is_some_and(is_a_shells)
}

/// The longest wait between two runs. `reset_timeout` is too short to go by, since a trial costs one
/// connection, and a run that comes too early costs one of the few that the user allows.
pub fn patience(policy: &Policy) -> Duration {
    policy.max_reset_timeout * 2
}

/// The chosen mirrors that did not work before a failed run, or do not now if `ask_again`. The hooks
/// cannot see a mirror that answers with errors, or not at all.
pub async fn failed_mirrors(
    chooser: &Chooser,
    choices: &[Choice<'_>],
    ask_again: bool,
) -> Vec<FailedUpstream> {
    let check = async |choice: &Choice<'_>| {
        let cause = match choice.fault() {
            None if ask_again => chooser.fault_of(choice.mirror()).await?,
            known => known?.clone(),
        };
        let now = super::timestamp();
        Some(FailedUpstream {
            name: choice.list.name.clone(),
            urls: vec![choice.mirror().origin()],
            first_failure: now.clone(),
            last_failure: now.clone(),
            failures: 1,
            cause,
            opened: Some(now),
            ..FailedUpstream::default()
        })
    };
    join_all(choices.iter().map(check)).await.into_iter().flatten().collect()
}

/// Waits until each of the `failed` upstreams is back, or has a mirror that works. It returns false
/// if that took longer than [`patience`].
pub async fn await_recovery(
    failed: &[FailedUpstream],
    lists: &[MirrorList],
    chooser: &Chooser,
    policy: &Policy,
) -> bool {
    let recovery = async |upstream: &FailedUpstream| {
        let list = list_of(upstream, lists).await;
        let is_back = async || match list {
            Some(list) => chooser.choose(list).await.fault().is_none(),
            None => takes_connections(&upstream.addresses, policy.connect_timeout).await,
        };
        // An endpoint that failed by its answers may have taken connections all along.
        if list.is_none() && !upstream.urls.is_empty() && is_back().await {
            return sleep(policy.max_reset_timeout).await;
        }
        for gap in std::iter::successors(Some(FIRST_GAP), |&gap| Some(LONGEST_GAP.min(gap * 2))) {
            sleep(gap).await;
            if is_back().await {
                break;
            }
        }
    };
    let down =
        failed.iter().filter(|upstream| upstream.is_outage() && upstream.recovered.is_none());
    timeout(patience(policy), join_all(down.map(recovery))).await.is_ok()
}

/// The mirrors of which `upstream` is one.
async fn list_of<'a>(upstream: &FailedUpstream, lists: &'a [MirrorList]) -> Option<&'a MirrorList> {
    if let Some(list) = lists.iter().find(|list| list.name == upstream.name) {
        return Some(list);
    }
    for list in lists {
        for mirror in &list.mirrors {
            let (host, port) = (mirror.location.authority.host(), mirror.location.port);
            let mut found = lookup_host(format!("{host}:{port}")).await.into_iter().flatten();
            if host == upstream.name || found.any(|address| upstream.addresses.contains(&address)) {
                return Some(list);
            }
        }
    }
    None
}

/// With no address to dial, nothing says otherwise.
async fn takes_connections(addresses: &[SocketAddr], limit: Duration) -> bool {
    let dials = addresses.iter().map(|&address| Dialer(None).half_connect(address, limit));
    addresses.is_empty() || join_all(dials).await.iter().any(Result::is_ok)
}
