//! `exec`: sets up a guard, runs the job, and tells what happened to it.
//!
//! Each run of the command has mirrors chosen for it and an agent of its own. There is more than one
//! run only with `--retry`.

mod files;
mod guard;
pub mod helper;
mod long_waits;
mod mirrors;
mod retry;
pub mod signals;
mod summary;
mod user;
mod watcher;

use std::{
    io::ErrorKind,
    os::unix::process::ExitStatusExt,
    process::{Command, ExitCode, ExitStatus},
    time::SystemTime,
};

use anyhow::Result;
use files::ReportFiles;
use long_waits::LongWaits;
use mirrors::{Choice, Chooser, MirrorList, Settings};
use nix::{
    sys::resource::{Resource, getrlimit},
    unistd::Pid,
};
use signals::Signals;
use user::Invoker;
use watcher::Watcher;

use super::args::{Exec, Global, UsageError};
use crate::{
    api::{JobReport, Run},
    bpf::sys::{self, ChildSetup},
    config::{CgroupChoice, Config, Source},
    logging::{self, Log},
    task,
};

const REPORT_VERSION: u32 = 1;
/// The agent raises these for itself.
const LIMITS: [Resource; 2] = [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK];

/// What all runs of the command share.
struct Job<'a> {
    flags: &'a Exec,
    source: &'a Source,
    config: &'a Config,
    mirrors: Vec<MirrorList>,
    chooser: Chooser,
    invoker: &'a Invoker,
    files: ReportFiles<'a>,
    /// As they were before any agent started.
    limits: Vec<(Resource, (u64, u64))>,
    signals: Signals,
    log: Log,
}

/// Runs the command, and returns its status.
pub fn exec(global: &Global, flags: &Exec) -> Result<ExitCode> {
    let source = flags.source(global, variables())?;
    let (config, environment) = (source.load()?, &source.environment);
    let mirrors = mirrors::parse(&flags.mirrors, environment)
        .map_err(|why| UsageError(format!("--mirror: {why}")))?;
    if flags.whole_cgroup && !matches!(config.kernel.cgroup, Some(CgroupChoice::Directory(_))) {
        return Err(UsageError("--whole-cgroup needs --cgroup DIRECTORY".into()).into());
    }
    let invoker = Invoker::of(environment)?;
    let files = ReportFiles::new(&flags.reports, environment, &invoker);
    let mut report = JobReport {
        version: REPORT_VERSION,
        started: timestamp(),
        ended: timestamp(),
        observe_only: config.observe_only,
        ..JobReport::default()
    };
    // A report that cannot be written should fail the job now, and an old one must not pass for its own.
    files.write(&report).map_err(|error| UsageError(format!("{error:#}")))?;
    let (signals, mut signal_helper) = Signals::block()?;
    let job = Job {
        flags,
        source: &source,
        config: &config,
        mirrors,
        chooser: Chooser::new(environment, config.defaults.connect_timeout),
        invoker: &invoker,
        files,
        limits: LIMITS.into_iter().filter_map(|kind| Some((kind, getrlimit(kind).ok()?))).collect(),
        signals,
        log: logging::start_for_job(flags.options.log_format, flags.options.log_level)?,
    };
    let runtime = task::runtime()?;
    let status = runtime.block_on(job.run_with_retries(&mut report));
    // A mirror's name may still be being looked up, which nothing can cancel.
    runtime.shutdown_background();
    _ = signal_helper.kill().and_then(|()| signal_helper.wait());
    let status = status?;

    (report.ended, report.exit_code) = (timestamp(), Some(exit_code(status)));
    if let Err(error) = job.files.write(&report) {
        job.say(&format!("{error:#}"));
    }
    drop(job);
    // A shell leaves its loop on Ctrl-C only if its child died of the signal.
    status.signal().into_iter().for_each(sys::die_of);
    Ok(exit_code(status).into())
}

impl Job<'_> {
    async fn run_with_retries(&self, report: &mut JobReport) -> Result<ExitStatus> {
        let (policy, most) = (&self.config.defaults, usize::from(self.flags.retry) + 1);
        loop {
            let started = timestamp();
            let status = self.run_once(report).await?;
            if self.flags.retry > 0 {
                report.runs.push(Run {
                    started,
                    ended: timestamp(),
                    exit_code: exit_code(status),
                    findings: report.findings.clone(),
                    mirrors: report.mirrors.clone(),
                });
            }
            let runs = report.runs.len().max(1);
            if runs == most || !report.findings.outage || !self.has_failed(status) {
                return Ok(status);
            }
            self.save(report);
            self.say(&format!(
                "run {runs} of at most {most} failed during an outage; waiting up to {} for that to end",
                humantime::format_duration(retry::patience(policy))
            ));
            let failed = &report.findings.upstreams;
            let recovery = retry::await_recovery(failed, &self.mirrors, &self.chooser, policy);
            let is_over = tokio::select! {
                biased;
                signal = self.signals.await_end() => return Ok(ExitStatus::from_raw(signal)),
                is_over = recovery => is_over,
            };
            self.say(match is_over {
                true => "running the command again",
                false => "the outage may not be over; running the command again",
            });
        }
    }

    /// Keeps `report` and its files up to date meanwhile.
    async fn run_once(&self, report: &mut JobReport) -> Result<ExitStatus> {
        let environment = &self.source.environment;
        let choices = self.chooser.choose_all(&self.mirrors).await;
        report.mirrors = choices.iter().map(Choice::report).collect();
        for line in report.mirrors.iter().filter_map(summary::mirror_line) {
            self.announce(&line);
        }
        let settings = self.invoker.act(|| Settings::of(&choices, environment))?;
        let (mut watcher, problem) = Watcher::start(self.flags, self.source, self.config).await?;
        if let Some(problem) = &problem {
            self.say(&format!("warning: the job runs unguarded: {problem}"));
        }
        report.problem = problem;

        let mut command = Command::new(&self.flags.command[0]);
        command.args(&self.flags.command[1..]);
        settings.apply_to(&mut command);
        let setup = ChildSetup {
            cgroup: watcher.admit(&mut command)?,
            limits: self.limits.clone(),
            user: self.invoker.for_job(&mut command),
            signal_mask: Some(self.signals.inherited_mask),
            // SIGKILL cannot be passed on, and whoever sends it means the job.
            dies_with: Some(Pid::this()),
        };
        setup.apply_to(&mut command);
        let (mut long_waits, without_limit) =
            (LongWaits::default(), self.config.defaults.max_wait.is_none());
        let on_news = |seen| {
            report.findings = seen;
            long_waits
                .lines(&report.findings.waiting, without_limit)
                .iter()
                .for_each(|line| self.say(line));
            self.save(report);
        };
        let (status, seen) = watcher.during(self.wait_for(command), on_news).await;
        drop(watcher);
        self.invoker.act(|| drop(settings));
        let status = status?;

        match seen {
            Some(seen) => report.findings = seen,
            None => report.problem = Some("the agent ended before the job did".into()),
        }
        if self.has_failed(status) {
            let failed = retry::failed_mirrors(&self.chooser, &choices, self.flags.retry > 0).await;
            report.findings.outage |= !failed.is_empty();
            report.findings.upstreams.extend(failed);
        }
        for (line, is_outage) in
            summary::lines(&report.findings, status.success(), &self.flags.command)
        {
            if is_outage { self.announce(&line) } else { self.say(&line) }
        }
        Ok(status)
    }

    async fn wait_for(&self, command: Command) -> std::io::Result<ExitStatus> {
        let program = command.get_program().to_owned();
        match self.signals.spawn(command) {
            Ok(running) => running.wait().await,
            Err(error) => {
                self.say(&format!("cannot run {program:?}: {error}"));
                // These are the statuses that a shell gives.
                let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
                Ok(ExitStatus::from_raw(code << 8))
            }
        }
    }

    /// A job may catch the signal that cancels it, and exit with any status.
    fn has_failed(&self, status: ExitStatus) -> bool {
        retry::failed_by_itself(status) && self.signals.end_request().is_none()
    }

    /// Writes the report so far. If that keeps failing, the final write says so.
    fn save(&self, report: &mut JobReport) {
        report.ended = timestamp();
        _ = self.files.write(report);
    }

    fn say(&self, line: &str) {
        self.log.print(&format!("breaker-agent: {line}"));
    }

    /// Says it, and on GitHub also puts it on the run's own page.
    fn announce(&self, line: &str) {
        self.say(line);
        if self.source.environment.get("GITHUB_ACTIONS") == Some("true") {
            self.log.print(&summary::annotation(line));
        }
    }
}

/// This process's environment, but for what is not UTF-8.
fn variables() -> Vec<(String, String)> {
    let pairs = std::env::vars_os();
    pairs
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .collect()
}

fn timestamp() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

/// As a shell shows it.
fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
