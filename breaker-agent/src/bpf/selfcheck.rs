//! Sees the hooks refuse a real `connect()` before anyone relies on them.
//!
//! While it runs, the maps hold one rule, for a reserved loopback address, and discovery is off.
//! So wherever the hook is attached for it, it can refuse nothing else.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream},
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use breaker_core::{Rule, Scope, Time};
use nix::libc::{ECONNREFUSED, EPERM, ETIMEDOUT};

use super::{cgroup::Hierarchy, hooks::Loaded, sys::ChildSetup, temporary_cgroup::TemporaryCgroup};

/// The hidden subcommand that calls [`dial`].
pub const SUBCOMMAND: &str = "self-check";
const RESERVED: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 111, 111, 111)), 1);

/// Says where the refusal was seen. `None` if the hook made its rewrite, and loopback did not answer.
pub fn run(loaded: &mut Loaded) -> Result<Option<String>> {
    let own: Vec<_> = Hierarchy::read()?.own().collect();
    let temporary = own.iter().find_map(|own| TemporaryCgroup::under(own).ok());
    let (cgroup, place) = match &temporary {
        Some(temporary) => (temporary.path(), "a temporary cgroup"),
        None => (
            own.first().context("cannot find the agent's own cgroup for the self-check")?.as_path(),
            "the agent's own cgroup",
        ),
    };
    let rule = Rule { open_until: Some(Time::NEVER), enabled: true, ..Rule::default() };
    loaded.maps.set_rule(RESERVED, Scope::Shared, &rule)?;
    loaded.maps.lease_for_self_check(true)?;
    let errno = dial_through_hook(loaded, cgroup, temporary.as_ref());
    let counted = loaded.maps.counters(RESERVED, Scope::Shared).refused;
    loaded.maps.lease_for_self_check(false)?;
    loaded.maps.remove_rule(RESERVED, Scope::Shared);

    // Nothing listens there, so the errno alone would prove nothing.
    let errno = errno?;
    if let Some(loopbacks) = &mut loaded.hooks.loopbacks {
        loopbacks.netns = loaded.maps.netns;
        if counted > 0 && errno.is_some_and(|errno| ![0, EPERM, ECONNREFUSED].contains(&errno)) {
            return Ok(None);
        }
    }
    ensure!(
        errno == Some(ECONNREFUSED) && counted > 0,
        "the self-check failed: a connect that the hook should refuse gave errno {errno:?}, and the hook counted {counted}; \
         another cgroup program may be overriding ours (`bpftool cgroup tree` lists them), or before Linux 5.15, \
         the net_cls or net_prio controller of cgroup v1 may be in use"
    );
    Ok(Some(format!("the hook refused a real connect with ECONNREFUSED, in {place}")))
}

fn dial_through_hook(
    loaded: &mut Loaded,
    cgroup: &Path,
    temporary: Option<&TemporaryCgroup>,
) -> Result<Option<i32>> {
    // A socket belongs to the cgroup of the process that made it, so the dialling takes a child.
    let mut child = Command::new("/proc/self/exe");
    child.arg(SUBCOMMAND).env_clear().stdin(Stdio::null());
    ChildSetup {
        cgroup: temporary.map(TemporaryCgroup::procs_file).transpose()?,
        ..ChildSetup::default()
    }
    .apply_to(&mut child);
    let _link = loaded.hooks.attach_connect("connect4", cgroup)?;
    Ok(child.status().context("cannot start the self-check's process")?.code())
}

/// The errno of a connection to the reserved address.
pub fn dial() -> u8 {
    let result = TcpStream::connect_timeout(&RESERVED, Duration::from_secs(1));
    result.err().map_or(0, |error| error.raw_os_error().unwrap_or(ETIMEDOUT) as u8)
}
