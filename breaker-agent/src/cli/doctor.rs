//! `doctor`

use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;

use super::{
    args::{Cgroup, Global, Output},
    text::{self, BAD, DIM, DOUBTFUL, GOOD, PLAIN, paint},
};
use crate::{
    bpf::{
        Loaded, Placement, TemporaryCgroup, cgroup,
        preflight::{self, Way},
        selfcheck, xdp,
    },
    config::{Kernel, Mode},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// Only something optional does not work.
    Note,
    Failed,
    Skipped,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: String,
    result: Verdict,
    detail: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, check: &str, result: Verdict, detail: impl Into<String>) {
        self.0.push(Finding { check: check.into(), result, detail: detail.into() });
    }

    /// Runs `check` if what it builds on has passed, and says whether it passed too.
    fn run(&mut self, name: &str, possible: bool, check: impl FnOnce() -> Result<String>) -> bool {
        let (result, detail) = match possible.then(check) {
            Some(Ok(found)) => (Verdict::Ok, found),
            Some(Err(error)) => (Verdict::Failed, format!("{error:#}")),
            None => (Verdict::Skipped, "mend the failure above first".into()),
        };
        self.add(name, result, detail);
        result == Verdict::Ok
    }
}

pub fn doctor(global: &Global, cgroup: Cgroup, output: Output) -> Result<ExitCode> {
    let config = global.source(Mode::Check, cgroup)?.load()?;
    let Findings(findings) = examine(&config.kernel);
    let healthy = findings.iter().all(|finding| finding.result != Verdict::Failed);
    let lines = findings.iter().map(|Finding { check, result, detail }| {
        let (word, style) = match result {
            Verdict::Ok => ("ok  ", GOOD),
            Verdict::Note => ("note", DOUBTFUL),
            Verdict::Failed => ("FAIL", BAD),
            Verdict::Skipped => ("skip", DIM),
        };
        format!("{}  {}\n", paint(word, style), paint(&format!("{check:<13} {detail}"), PLAIN))
    });
    let plain = lines.collect::<String>()
        + if healthy {
            "This machine can enforce.\n"
        } else {
            "This machine cannot enforce as it is.\n"
        };
    text::print(&if output.json {
        text::json_line(&serde_json::json!({"can_enforce": healthy, "checks": findings}))?
    } else {
        plain
    })?;
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Whatever it attaches has no lease, so it refuses nothing, and is gone when this returns.
fn examine(kernel: &Kernel) -> Findings {
    let mut findings = Findings::default();
    let privileged = findings.run("capabilities", true, preflight::privileges);
    let can_load = findings.run("kernel", privileged, || Ok(Way::probe()?.describe()));
    for lack in Way::probe().iter().flat_map(|way| way.lacks()) {
        findings.add("kernel lacks", Verdict::Note, lack);
    }
    let hierarchy = cgroup::Hierarchy::read();
    let gateway_only =
        kernel.cgroup == Some(crate::config::CgroupChoice::Off) && !kernel.xdp.is_empty();
    let mut placement = Placement { interfaces: kernel.xdp.clone(), ..Placement::default() };

    if !gateway_only {
        let mounted = findings.run("cgroup v2", true, || {
            let mounts = hierarchy.as_ref().map_err(|error| anyhow!("{error:#}"))?.mounts().iter();
            Ok(format!(
                "mounted at {}",
                mounts.map(|mount| mount.display().to_string()).collect::<Vec<_>>().join(", ")
            ))
        });
        // Any value makes it load the cgroup programs.
        placement.cgroup = Some("/".into());
        let refuses = findings.run("refusal", can_load && mounted, || {
            selfcheck::run(&mut Loaded::new(&placement)?)?.context(
                "loopback does not answer a rewrite; bring lo up, and let it through the firewall",
            )
        });
        if refuses && !preflight::has_perfmon() {
            findings.add(
                "names",
                Verdict::Note,
                "without CAP_PERFMON, `status` shows refused processes by id alone, and some ICMP errors do not count",
            );
        }
        match &kernel.cgroup {
            None => findings.add(
                "cgroup",
                Verdict::Note,
                "none is chosen; `run` needs kernel.cgroup or --cgroup",
            ),
            Some(choice) => {
                findings.run("cgroup", mounted, || {
                    let Some(path) = cgroup::resolve(choice)? else {
                        return Ok("off: only the proxy runs".into());
                    };
                    if !refuses {
                        return Ok(format!("{} exists", path.display()));
                    }
                    Loaded::new(&placement)?.hooks.attach(&path)?;
                    Ok(format!("{} takes the hooks", path.display()))
                });
            }
        }
        match hierarchy.ok().and_then(|hierarchy| hierarchy.own().find_map(|own| TemporaryCgroup::under(&own).ok())) {
            Some(_) => findings.add("exec", Verdict::Ok, "this user can make a cgroup for a command"),
            None => findings.add("exec", Verdict::Note, "this user cannot make a cgroup, which only `exec` needs; run that with sudo, or in a delegated cgroup"),
        }
    }
    for name in &kernel.xdp {
        findings.run(&format!("xdp {name}"), can_load, || {
            let interface = xdp::Interface::find(name)?;
            Ok(format!(
                "{} takes the program",
                Loaded::new(&placement)?.hooks.attach_xdp(&interface)?
            ))
        });
    }
    findings
}
