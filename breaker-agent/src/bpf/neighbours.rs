//! Looks for other programs on the connect hooks.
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

/// The name of a program that is no agent's, and sees the connects made in `cgroup`. It takes
/// `CAP_SYS_ADMIN`.
pub fn other_connect_hook(cgroup: &Path) -> Result<Option<String>> {
    let attached = sys::connect_programs(&File::open(cgroup)?)?;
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
