//! `exec`: sets up a guard, runs the job, and tells what happened to it.

mod guard;
mod lockfiles;
mod mirrors;
pub mod signals;
pub mod sudo;
mod summary;
mod user;

use std::{
    io::ErrorKind,
    os::unix::process::ExitStatusExt,
    process::{Command, ExitCode, ExitStatus},
    time::SystemTime,
};

use anyhow::{Context, Result};
use guard::{Guard, Place};
use mirrors::Ports;
use nix::{
    sys::resource::{Resource, getrlimit},
    unistd::{Pid, Uid},
};
use signals::Signals;
use sudo::Helper;
use user::Invoker;

use super::args::{Exec, Global, UsageError};
use crate::{
    api::JobReport,
    bpf::sys::{self, ChildSetup},
    config::{CgroupChoice, Config, Environment, Source},
    logging::{self, Log},
    task,
};

const REPORT_VERSION: u32 = 1;
/// The agent raises these for itself.
const LIMITS: [Resource; 2] = [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK];

/// Where the agent runs.
enum Watcher {
    Here(Box<Guard>),
    UnderSudo(Helper),
    Nowhere,
}

pub fn exec(global: &Global, flags: &Exec) -> Result<ExitCode> {
    let source = flags.source(global, Environment::of_process())?;
    let config = source.load()?;
    if flags.whole_cgroup && !matches!(config.kernel.cgroup, Some(CgroupChoice::Directory(_))) {
        return Err(UsageError("--whole-cgroup needs --cgroup DIRECTORY".into()).into());
    }
    let invoker = Invoker::of(&source.environment)?;
    // A report that cannot be written should fail the job now, and an old one must not pass for its own.
    invoker
        .act(|| summary::write(&flags.reports, None))
        .map_err(|it| UsageError(format!("{it:#}")))?;
    let limits = LIMITS.into_iter().filter_map(|it| Some((it, getrlimit(it).ok()?))).collect();
    let (signals, mut signal_helper) = Signals::block()?;
    let log = logging::start_for_job(flags.options.log_format, flags.options.log_level)?;
    let started = SystemTime::now();

    let (status, report, ports) = task::runtime()?.block_on(async {
        let (mut watcher, problem) = start(flags, &source, &config, &log).await?;
        let mut command = Command::new(&flags.command[0]);
        let (ports, cgroup) = match &watcher {
            Watcher::Here(guard) => (guard.ports(), guard.procs_file()?),
            Watcher::UnderSudo(helper) => (helper.ports.clone(), None),
            Watcher::Nowhere => (Ports::new(), None),
        };
        mirrors::set_variables(
            command.args(&flags.command[1..]),
            &config,
            &ports,
            &source.environment,
        );
        let setup = ChildSetup {
            cgroup,
            limits,
            user: invoker.for_job(&mut command),
            signal_mask: Some(signals.inherited_mask),
            // SIGKILL cannot be passed on, and whoever sends it means the job.
            dies_with: Some(Pid::this()),
        };
        setup.apply_to(&mut command);
        let job = run(signals, command, &log);
        let (status, mut report) = match &mut watcher {
            Watcher::Here(guard) => guard.during(job).await,
            Watcher::UnderSudo(helper) => (job.await, helper.finish()),
            Watcher::Nowhere => (job.await, JobReport::default()),
        };
        report.problem = problem.or(report.problem);
        anyhow::Ok((status?, report, ports))
    })?;
    _ = signal_helper.kill().and_then(|()| signal_helper.wait());

    let stamp = |time| humantime::format_rfc3339_millis(time).to_string();
    let report = JobReport {
        version: REPORT_VERSION,
        started: stamp(started),
        ended: stamp(SystemTime::now()),
        exit_code: status.code().or(status.signal().map(|it| 128 + it)).unwrap_or(1) as u8,
        ..report
    };
    let mut lines = summary::lines(&report, &flags.command);
    invoker.act(|| {
        lines.extend(lockfiles::repair(&config, &ports, started));
        lines.extend(
            summary::write(&flags.reports, Some(&report)).err().map(|it| format!("{it:#}")),
        );
    });
    lines.iter().for_each(|line| log.print(&format!("breaker-agent: {line}")));
    drop(log);
    // A shell leaves its loop on Ctrl-C only if its child died of the signal.
    status.signal().into_iter().for_each(sys::die_of);
    Ok(report.exit_code.into())
}

/// With `--best-effort`, it also returns why the job is not guarded.
async fn start(
    flags: &Exec,
    source: &Source,
    config: &Config,
    log: &Log,
) -> Result<(Watcher, Option<String>)> {
    let here = async |place| Guard::start(flags, source.clone(), config.clone(), place).await;
    let guarded = match Place::make(flags, config, None) {
        Ok(place) => here(place).await.map(|guard| Watcher::Here(guard.into())),
        Err(error) if Uid::effective().is_root() => Err(error),
        Err(error) => Helper::start().map(Watcher::UnderSudo).with_context(|| format!("{error:#}")),
    };
    let problem = match guarded {
        Err(error) if flags.best_effort => {
            logging::origins_only(&format!("{error:#}")).replace('\n', " ")
        }
        guarded => return Ok((guarded?, None)),
    };
    log.print(&format!("breaker-agent: warning: the job runs unguarded: {problem}"));
    // Mirrors need no privileges.
    let has_ports = config.upstreams.iter().any(|it| it.listen.is_some());
    let proxy = if has_ports { here(Place::Unguarded).await.ok() } else { None };
    Ok((proxy.map_or(Watcher::Nowhere, |guard| Watcher::Here(guard.into())), Some(problem)))
}

async fn run(signals: Signals, command: Command, log: &Log) -> std::io::Result<ExitStatus> {
    let program = command.get_program().to_owned();
    match signals.spawn(command) {
        Ok(mut job) => job.wait().await,
        Err(error) => {
            log.print(&format!("breaker-agent: cannot run {program:?}: {error}"));
            // These are the statuses that a shell gives.
            let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
            Ok(ExitStatus::from_raw(code << 8))
        }
    }
}
