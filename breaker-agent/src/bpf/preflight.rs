//! Whether this machine can enforce. Each check says what it found, or what to do about it.

use anyhow::{Context, Result, bail};
use aya::{
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported},
};
use nix::sys::utsname::uname;

const CAP_NET_ADMIN: u32 = 12;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;
const PROXY_ALONE: &str = "or use `--cgroup off` for the proxy alone";

fn effective_capabilities() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")
        .context("cannot read /proc/self/status; mount /proc")?;
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    Ok(mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0))
}

fn has(effective: u64, capability: u32) -> bool {
    effective & (1 << capability | 1 << CAP_SYS_ADMIN) != 0
}

pub fn privileges() -> Result<String> {
    judge_capabilities(effective_capabilities()?)
}

/// Whether the hooks may read a refused process's name, and write debug lines.
pub fn has_perfmon() -> bool {
    effective_capabilities().is_ok_and(|effective| has(effective, CAP_PERFMON))
}

fn judge_capabilities(effective: u64) -> Result<String> {
    let needed = [("CAP_BPF", CAP_BPF), ("CAP_NET_ADMIN", CAP_NET_ADMIN)];
    let missing: Vec<_> =
        needed.into_iter().filter(|(_, bit)| !has(effective, *bit)).map(|(name, _)| name).collect();
    if !missing.is_empty() {
        bail!(
            "missing privileges: loading the hooks needs {}; run with sudo, grant the capabilities, {PROXY_ALONE}",
            missing.join(" and ")
        );
    }
    Ok("CAP_BPF and CAP_NET_ADMIN are in effect".into())
}

/// Asks for the helper rather than the version, since vendors backport it.
pub fn helper() -> Result<String> {
    let supported = is_helper_supported(ProgramType::CgroupSockAddr, BpfHelper::BPF_FUNC_set_retval).with_context(|| {
        format!("the kernel lets this process load no eBPF; leave any user namespace, seccomp filter or sandbox, {PROXY_ALONE}")
    })?;
    judge_kernel(&uname()?.release().to_string_lossy(), supported)
}

fn judge_kernel(release: &str, has_helper: bool) -> Result<String> {
    if !has_helper {
        bail!(
            "Linux {release} is too old: its connect hooks can only fail with EPERM, never ECONNREFUSED; \
             use Linux 6.1 or later, {PROXY_ALONE}"
        );
    }
    Ok(format!("Linux {release} has bpf_set_retval for connect hooks"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_missing_capability_is_named() {
        let message = judge_capabilities(1 << CAP_BPF).unwrap_err().to_string();
        assert!(message.contains("needs CAP_NET_ADMIN;"), "{message}");
        assert!(judge_capabilities(1 << CAP_BPF | 1 << CAP_NET_ADMIN).is_ok());
        assert!(judge_capabilities(1 << CAP_SYS_ADMIN).is_ok());
    }

    #[test]
    fn the_helper_decides_and_not_the_version() {
        let message = judge_kernel("5.15.0", false).unwrap_err().to_string();
        assert!(message.contains("5.15.0") && message.contains("6.1 or later"), "{message}");
        assert!(judge_kernel("5.14.0-570.el9", true).is_ok());
    }
}
