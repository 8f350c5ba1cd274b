//! Guards a plain user's job, with only the agent under sudo.
//!
//! The user's own process is moved into the guarded cgroup, and starts the job itself. So the job
//! keeps its environment, descriptors, limits and terminal, none of which would all survive sudo.
//! The two talk in lines of JSON: a request, the proxy's ports, and at the end of input the report.

use std::{
    ffi::OsString,
    io::{self, BufRead, BufReader, IsTerminal, Write, stderr, stdin, stdout},
    process::{Child, ChildStdout, Command, Stdio},
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, bail};
use nix::sys::signal::SigSet;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    guard::{Guard, Place},
    mirrors::Ports,
};
use crate::{
    api::JobReport,
    bpf::sys::{self, ChildSetup},
    cli::args::{self, Cli, GUARD_HELPER},
    logging, task,
};

/// The helper's libraries read these from its own environment. No other may change what root runs.
const ADOPTED_VARIABLES: [&str; 2] = ["BREAKER_", "SSL_CERT_"];

/// It goes by a pipe, since sudo logs a command line and any user can read one.
#[derive(Serialize, Deserialize)]
struct Request {
    pid: u32,
    arguments: Vec<OsString>,
    environment: Vec<(String, String)>,
}

pub struct Helper {
    sudo: Child,
    answers: BufReader<ChildStdout>,
    log: Option<JoinHandle<()>>,
    pub ports: Ports,
}

impl Helper {
    /// Returns once this process is guarded.
    pub fn start() -> Result<Self> {
        let mut command = Command::new("sudo");
        command.args((!stderr().is_terminal()).then_some("-n"));
        command.arg(std::env::current_exe()?).arg(GUARD_HELPER);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        ChildSetup::default().apply_to(&mut command);
        let mut sudo = command.spawn().context("cannot run sudo")?;
        let pipes = sudo.stdout.take().zip(sudo.stderr.take());
        let (answers, mut errors) = pipes.context("sudo has no pipes")?;
        let variables = std::env::vars_os();
        let request = Request {
            pid: std::process::id(),
            arguments: std::env::args_os().collect(),
            environment: variables
                .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
                .collect(),
        };
        // If sudo has said no, its own words tell more than a broken pipe.
        _ = sudo.stdin.as_mut().map(|input| send(input, &request));
        let mut answers = BufReader::new(answers);
        let Ok(ports) = receive(&mut answers) else {
            let complaint = io::read_to_string(errors)?;
            sudo.wait()?;
            bail!("nor did sudo help: {}", complaint.trim().trim_start_matches("breaker-agent: "));
        };
        let log = thread::Builder::new().spawn(move || {
            if io::copy(&mut errors, &mut stderr()).is_err() {
                _ = io::copy(&mut errors, &mut io::sink());
            }
        })?;
        Ok(Self { sudo, answers, log: Some(log), ports })
    }

    pub fn finish(&mut self) -> JobReport {
        self.sudo.stdin.take();
        let report = receive(&mut self.answers);
        _ = self.sudo.wait();
        self.log.take().map(JoinHandle::join);
        let problem = Some("the agent ended before the job did".into());
        report.unwrap_or(JobReport { problem, ..JobReport::default() })
    }
}

/// It ends with its input, and so with the launcher. Signals are meant for the job.
pub fn serve_as_helper() -> Result<()> {
    SigSet::all().thread_block()?;
    let Request { pid, arguments, environment } = receive(&mut stdin().lock())?;
    for (name, value) in &environment {
        if ADOPTED_VARIABLES.iter().any(|start| name.starts_with(start)) {
            sys::set_variable(name, value);
        }
    }
    let Cli { global, command: args::Command::Exec(flags) } = Cli::of(arguments) else {
        bail!("process {pid} is no `exec`");
    };
    let source = flags.source(&global, environment.into_iter().collect())?;
    let config = source.load()?;
    let place = Place::make(&flags, &config, Some(pid))?;
    let _log = logging::start_for_job(flags.options.log_format, flags.options.log_level)?;
    let report = task::runtime()?.block_on(async {
        let mut guard = Guard::start(&flags, source, config, place).await?;
        send(&mut stdout(), &guard.ports())?;
        let end = tokio::task::spawn_blocking(|| io::copy(&mut stdin(), &mut io::sink()));
        anyhow::Ok(guard.during(end).await.1)
    })?;
    send(&mut stdout(), &report)
}

fn send(to: &mut impl Write, message: &impl Serialize) -> Result<()> {
    Ok(writeln!(to, "{}", serde_json::to_string(message)?)?)
}

fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> Result<T> {
    Ok(serde_json::from_str(&from.lines().next().context("the other side has ended")??)?)
}
