//! Guards a job from another process, so that only the agent is under sudo, or lasts for one run.
//!
//! The user's own process is moved into the guarded cgroup, and starts the job itself. So the job
//! keeps its environment, descriptors, limits and terminal, none of which would all survive sudo.
//! The two talk in lines of JSON: a request, the proxy's ports, and then the findings, the last of
//! them at the end of input.

use std::{
    ffi::OsString,
    io::{self, BufRead, BufReader, IsTerminal, Write, stderr, stdin, stdout},
    pin::pin,
    process::{Child, Command, Stdio},
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, bail};
use nix::sys::signal::SigSet;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::sync::mpsc;

use super::guard::{Guard, Place, Ports};
use crate::{
    api::Findings,
    bpf::sys::{self, ChildSetup},
    cli::args::{self, Cli, GUARD_HELPER},
    logging, task,
};

/// The helper's libraries read these from its own environment. No other may change what root runs.
const ADOPTED_VARIABLES: [&str; 2] = ["BREAKER_", "SSL_CERT_"];

/// How the helper is started.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Launch {
    Sudo,
    /// With our own privileges.
    Plain,
    /// The same, and with no hooks.
    ProxyOnly,
}

/// It goes by a pipe, since sudo logs a command line and any user can read one.
#[derive(Serialize, Deserialize)]
struct Request {
    pid: u32,
    launch: Launch,
    arguments: Vec<OsString>,
    environment: Vec<(String, String)>,
}

#[derive(Serialize, Deserialize)]
enum Update {
    News(Findings),
    Final(Findings),
}

pub struct Helper {
    process: Child,
    updates: mpsc::Receiver<Update>,
    log: Option<JoinHandle<()>>,
    pub ports: Ports,
}

impl Helper {
    /// Returns once this process is guarded.
    pub fn start(launch: Launch) -> Result<Self> {
        let (mut command, setup) = if launch == Launch::Sudo {
            let mut sudo = Command::new("sudo");
            sudo.args((!stderr().is_terminal()).then_some("-n")).arg(std::env::current_exe()?);
            (sudo, ChildSetup::default())
        } else {
            let signal_mask = Some(SigSet::all());
            (Command::new("/proc/self/exe"), ChildSetup { signal_mask, ..ChildSetup::default() })
        };
        command.arg(GUARD_HELPER).stdin(Stdio::piped());
        setup.apply_to(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
        let program = command.get_program().display().to_string();
        let mut process = command.spawn().with_context(|| format!("cannot run {program}"))?;
        let pipes = process.stdout.take().zip(process.stderr.take());
        let (answers, mut errors) = pipes.context("the helper has no pipes")?;
        let request = Request {
            pid: std::process::id(),
            launch,
            arguments: std::env::args_os().collect(),
            environment: super::variables(),
        };
        // If sudo has said no, its own words tell more than a broken pipe.
        _ = process.stdin.as_mut().map(|input| send(input, &request));
        let mut answers = BufReader::new(answers);
        let Ok(ports) = receive(&mut answers) else {
            let complaint = io::read_to_string(errors)?;
            process.wait()?;
            let lead = if launch == Launch::Sudo { "nor did sudo help: " } else { "" };
            bail!("{lead}{}", complaint.trim().trim_start_matches("breaker-agent: "));
        };
        let log = thread::Builder::new().spawn(move || {
            if io::copy(&mut errors, &mut stderr()).is_err() {
                _ = io::copy(&mut errors, &mut io::sink());
            }
        })?;
        let (sender, updates) = mpsc::channel(1);
        thread::Builder::new().spawn(move || {
            while receive(&mut answers).is_ok_and(|update| sender.blocking_send(update).is_ok()) {}
        })?;
        Ok(Self { process, updates, log: Some(log), ports })
    }

    /// Waits for `job`, and then ends the helper. There are no final findings if it died before that.
    pub async fn during<T>(
        &mut self,
        job: impl Future<Output = T>,
        mut on_news: impl FnMut(Findings),
    ) -> (T, Option<Findings>) {
        // The first findings are on disk before the job starts.
        if let Some(Update::News(findings)) = self.updates.recv().await {
            on_news(findings);
        }
        let mut job = pin!(job);
        let result = loop {
            tokio::select! {
                result = &mut job => break result,
                Some(Update::News(findings)) = self.updates.recv() => on_news(findings),
            }
        };
        self.process.stdin.take();
        let mut last = None;
        while let Some(update) = self.updates.recv().await {
            if let Update::Final(findings) = update {
                last = Some(findings);
                break;
            }
        }
        _ = self.process.wait();
        self.log.take().map(JoinHandle::join);
        (result, last)
    }
}

/// It ends with its input, and so with the launcher. Signals are meant for the job.
pub fn serve_as_helper() -> Result<()> {
    SigSet::all().thread_block()?;
    let Request { pid, launch, arguments, environment } = receive(&mut stdin().lock())?;
    for (name, value) in &environment {
        if ADOPTED_VARIABLES.iter().any(|start| name.starts_with(start)) {
            sys::set_variable(name, value);
        }
    }
    let Cli { global, command: args::Command::Exec(flags) } = Cli::of(arguments) else {
        bail!("process {pid} is no `exec`");
    };
    let source = flags.source(&global, environment)?;
    let config = source.load()?;
    let place = match launch {
        Launch::ProxyOnly => Place::Unguarded,
        Launch::Sudo | Launch::Plain => Place::make(&flags, &config, Some(pid))?,
    };
    let _log = logging::start_for_job(flags.options.log_format, flags.options.log_level)?;
    let findings = task::runtime()?.block_on(async {
        let mut guard = Guard::start(&flags, source, config, place).await?;
        send(&mut stdout(), &guard.ports())?;
        let end = tokio::task::spawn_blocking(|| io::copy(&mut stdin(), &mut io::sink()));
        let on_news = |findings| _ = send(&mut stdout(), &Update::News(findings));
        anyhow::Ok(guard.during(end, on_news).await.1)
    })?;
    send(&mut stdout(), &Update::Final(findings))
}

fn send(to: &mut impl Write, message: &impl Serialize) -> Result<()> {
    Ok(writeln!(to, "{}", serde_json::to_string(message)?)?)
}

fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> Result<T> {
    Ok(serde_json::from_str(&from.lines().next().context("the other side has ended")??)?)
}
