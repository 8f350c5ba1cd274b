//! Loads the hooks, proves that they work, and attaches them.
//!
//! Nothing is pinned. Every link is a file descriptor of this process, so however it ends, the
//! kernel stops refusing.

mod btf;
pub mod cgroup;
pub mod dns;
mod hooks;
pub mod limits;
mod loopback;
mod maps;
pub mod other_programs;
pub mod preflight;
mod reports;
pub mod selfcheck;
pub mod sys;
mod temporary_cgroup;
mod traffic;
pub mod xdp;

use anyhow::Result;
pub use hooks::{Hooks, Loaded, Placement};
pub use maps::{LEASE, Maps, OwnSockets, Settings, scope_of};
pub use reports::{Report, Reports, RingBuffers};
pub use temporary_cgroup::TemporaryCgroup;
pub use traffic::Inspection;

/// `None` if that needs no kernel. The hooks do nothing until they are given a lease.
pub fn start(placement: &Placement) -> Result<Option<Loaded>> {
    if placement.cgroup.is_none() && placement.interfaces.is_empty() {
        return Ok(None);
    }
    preflight::privileges()?;
    let interfaces = placement
        .interfaces
        .iter()
        .map(|name| xdp::Interface::find(name))
        .collect::<Result<Vec<_>>>()?;
    let mut loaded = Loaded::new(placement)?;
    // The agent attaches once the hooks are free, and says why not until then.
    if let Some(cgroup) =
        placement.cgroup.as_ref().filter(|it| other_programs::exclusive_hook(it).is_none())
    {
        selfcheck::run(&mut loaded)?;
        loaded.hooks.attach(cgroup)?;
    }
    for interface in &interfaces {
        loaded.hooks.attach_xdp(interface)?;
    }
    Ok(Some(loaded))
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use sha2::{Digest, Sha256};

    /// `cargo xtask build` writes the sum of each source of the object beside it.
    #[test]
    fn the_embedded_object_is_built_from_the_current_sources() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let sums = fs::read_to_string(root.join("breaker-agent/bpf/sources.sha256")).unwrap();
        assert!(
            sums.contains("breaker-ebpf/src/main.rs") && sums.contains("breaker-common/src/lib.rs")
        );
        for (sum, file) in sums.lines().map(|line| line.split_once("  ").unwrap()) {
            let actual =
                format!("{:x}", Sha256::digest(fs::read(root.join(file)).unwrap_or_default()));
            assert_eq!(
                actual, sum,
                "{file} has changed since the eBPF object was built: run `cargo xtask build`"
            );
        }
    }
}
