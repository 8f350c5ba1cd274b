//! Whether this machine can enforce. Each check says what it found, or what to do about it.

use anyhow::{Context, Result, bail, ensure};
use aya::{
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported},
};
use nix::sys::{
    resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit},
    utsname::uname,
};

use super::sys;

/// `rewrite` has a newer kernel refuse as an older one must.
const WAY_VARIABLE: &str = "BREAKER_REFUSE_BY";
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

/// Whether the agent may enter other network namespaces, and look at other programs' hooks.
pub fn has_sys_admin() -> bool {
    effective_capabilities().is_ok_and(|effective| has(effective, CAP_SYS_ADMIN))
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

/// How the hooks bring about `ECONNREFUSED`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The connect hook sets the errno.
    Errno,
    /// It points the connect at a closed port of this host.
    Rewrite,
}

impl Way {
    /// Asks for each helper rather than for the version, since vendors backport them.
    pub fn probe() -> Result<Self> {
        raise_locked_memory();
        let sets_errno = offers(ProgramType::CgroupSockAddr, BpfHelper::BPF_FUNC_set_retval)?
            && offers(ProgramType::SockOps, BpfHelper::BPF_FUNC_get_netns_cookie)?;
        // It came with 5.10, as did the last of what the hooks need, which cannot itself be asked for.
        let has_the_rest = offers(ProgramType::SockOps, BpfHelper::BPF_FUNC_load_hdr_opt)?;
        let wanted = std::env::var(WAY_VARIABLE).unwrap_or_default().trim().to_lowercase();
        choose(sets_errno, has_the_rest, &wanted)
    }

    pub fn describe(self) -> String {
        let how = match self {
            Self::Errno => "refuses by errno: its connect hooks have bpf_set_retval",
            Self::Rewrite => "refuses by rewrite: a connect is pointed at a closed local port",
        };
        format!("Linux {} {how}", release())
    }

    /// What this kernel cannot do, each with what follows from that.
    pub fn lacks(self) -> Vec<&'static str> {
        let is_rewrite = self == Self::Rewrite;
        let lacks = [
            (
                is_rewrite,
                "a socket that is bound to an address, a device or a mark is never refused",
            ),
            (is_rewrite, "stall_timeout frees a client that reads, but not one that writes"),
            (
                sys::netns_cookie().is_err(),
                "in other network namespaces, only pods' readers and silent servers are seen",
            ),
            (xdp().is_err(), "kernel.xdp cannot be used"),
        ];
        lacks.into_iter().filter_map(|(is_lacking, what)| is_lacking.then_some(what)).collect()
    }
}

pub fn xdp() -> Result<()> {
    ensure!(
        offers(ProgramType::Xdp, BpfHelper::BPF_FUNC_xdp_load_bytes)?,
        "kernel.xdp: Linux {} lacks bpf_xdp_load_bytes; use Linux 5.18 or later, or empty the list",
        release()
    );
    Ok(())
}

fn offers(kind: ProgramType, helper: BpfHelper) -> Result<bool> {
    is_helper_supported(kind, helper).with_context(|| {
        format!("the kernel lets this process load no eBPF; leave any user namespace, seccomp filter or sandbox, {PROXY_ALONE}")
    })
}

fn choose(sets_errno: bool, has_the_rest: bool, wanted: &str) -> Result<Way> {
    ensure!(
        sets_errno || has_the_rest,
        "Linux {} is too old for the hooks; use Linux 5.10 or later, {PROXY_ALONE}",
        release()
    );
    match wanted {
        "" | "auto" if sets_errno => Ok(Way::Errno),
        "" | "auto" | "rewrite" => Ok(Way::Rewrite),
        _ => bail!("environment variable {WAY_VARIABLE}: {wanted:?} is neither auto nor rewrite"),
    }
}

fn release() -> String {
    uname().map(|it| it.release().to_string_lossy().into_owned()).unwrap_or_default()
}

/// Before Linux 5.11, maps and programs count as locked memory, summed over all of a user's
/// processes. Only `CAP_SYS_RESOURCE` can lift the hard limit.
fn raise_locked_memory() {
    if setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY).is_err()
        && let Ok((_, hard)) = getrlimit(Resource::RLIMIT_MEMLOCK)
    {
        _ = setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard);
    }
}

/// Why the kernel may have turned the maps down.
pub fn no_room_for_maps(way: Way) -> String {
    match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((limit, _)) if way == Way::Rewrite && limit != RLIM_INFINITY => format!(
            "the kernel did not accept the maps, which before Linux 5.11 count against the limit of {} KiB \
             on locked memory; lift it (`ulimit -l unlimited`), or grant CAP_SYS_RESOURCE",
            limit / 1024
        ),
        _ => "the kernel did not accept the maps".into(),
    }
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
    fn the_helpers_decide_the_way_and_not_the_version() {
        assert_eq!(choose(true, true, "").unwrap(), Way::Errno);
        assert_eq!(choose(false, true, "").unwrap(), Way::Rewrite);
        assert_eq!(choose(true, true, "rewrite").unwrap(), Way::Rewrite);
        assert!(choose(false, false, "").unwrap_err().to_string().contains("5.10 or later"));
        assert!(choose(true, true, "eperm").unwrap_err().to_string().contains(WAY_VARIABLE));
    }
}
