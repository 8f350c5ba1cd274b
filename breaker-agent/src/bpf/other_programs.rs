//! Looks for other programs on the hooks that the agent uses.
//!
//! A network plugin that balances at the socket, as Cilium does, chooses a Service's backend there.
//! The agent cannot see by which rules, so it must not choose one too.

use std::{fs::File, path::Path};

use anyhow::Result;
use aya::{
    maps::MapInfo,
    programs::{ProgramInfo, loaded_programs},
};

use super::sys;

/// The kernel's numbers for the connect hooks of IPv4 and IPv6.
const CONNECT: [u32; 2] = [10, 11];
/// And for `sock_ops`, the two `getpeername` hooks and `sock_release`.
const OTHERS: [u32; 4] = [3, 29, 30, 34];
const BPF_F_ALLOW_MULTI: u32 = 2;

/// Why the agent must keep off the cgroup, if a program there or above is attached exclusively, as
/// older Ciliums do. The kernel then either refuses the agent's hooks, or runs them in that one's place.
pub fn exclusive_hook(cgroup: &Path) -> Option<String> {
    let is_held = |directory: &&Path| {
        let Ok(file) = File::open(directory) else { return false };
        let hooks = CONNECT.into_iter().chain(OTHERS);
        let mut attached = hooks.filter_map(|hook| sys::attached_programs(&file, hook, false).ok());
        attached.any(|(ids, flags)| !ids.is_empty() && flags & BPF_F_ALLOW_MULTI == 0)
    };
    let held = cgroup.ancestors().find(is_held)?;
    Some(format!(
        "another program holds a socket hook of {} exclusively, as an older Cilium does, so the agent \
         keeps off and guards no connection; `bpftool cgroup tree` names it",
        held.display()
    ))
}

/// The name of a program that is no agent's, and sees the connects made in `cgroup`. It takes
/// `CAP_SYS_ADMIN`.
pub fn other_connect_hook(cgroup: &Path) -> Result<Option<String>> {
    let (cgroup, mut attached) = (File::open(cgroup)?, Vec::new());
    for hook in CONNECT {
        attached.extend(sys::attached_programs(&cgroup, hook, true)?.0);
    }
    let mut programs = loaded_programs().flatten().filter(|it| attached.contains(&it.id()));
    let other = programs.find(|it| !is_an_agents(it));
    Ok(other.map(|it| String::from_utf8_lossy(it.name()).into_owned()))
}

/// During an upgrade, two agents run on one node.
fn is_an_agents(program: &ProgramInfo) -> bool {
    let maps = program.map_ids().ok().flatten().unwrap_or_default();
    let is_ours = |id| MapInfo::from_id(id).is_ok_and(|map| map.name() == b"RULES");
    program.name().starts_with(b"connect") && maps.into_iter().any(is_ours)
}
