//! The command line.

mod args;
mod check;
mod client;
mod control;
mod doctor;
mod events;
mod exec;
mod explain;
mod fleet;
mod report;
mod run;
mod status;
mod text;
mod waits;

use std::{
    io::{self, ErrorKind, Write},
    process::ExitCode,
};

use anyhow::Result;
use args::{Cli, Command, UsageError};
use clap::CommandFactory;

use crate::{bpf::selfcheck, config::ConfigError, logging::origins_only};

pub fn main() -> ExitCode {
    let result = if fleet::is_called_as_plugin() {
        fleet::main().map(|()| ExitCode::SUCCESS)
    } else {
        dispatch(Cli::of(std::env::args_os()))
    };
    match result {
        Ok(code) => code,
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            _ = writeln!(io::stderr(), "breaker-agent: {error:#}");
            ExitCode::from(if is_wrong_input(&error) { 2 } else { 1 })
        }
    }
}

fn is_wrong_input(error: &anyhow::Error) -> bool {
    error.is::<ConfigError>() || error.is::<UsageError>()
}

/// The same error, fit for a job's log.
fn without_secrets(error: anyhow::Error) -> anyhow::Error {
    let text = origins_only(&format!("{error:#}"));
    if is_wrong_input(&error) { UsageError(text).into() } else { anyhow::anyhow!(text) }
}

fn dispatch(Cli { global, command }: Cli) -> Result<ExitCode> {
    match command {
        Command::Run { options, shutdown_delay } => run::run(&global, &options, shutdown_delay)?,
        Command::Exec(flags) => return exec::exec(&global, &flags).map_err(without_secrets),
        Command::Check { cgroup, output } => check::check(&global, cgroup, output)?,
        Command::Doctor { cgroup, output } => return doctor::doctor(&global, cgroup, output),
        Command::Status { target, watch, output } => {
            status::status(&global, target.as_deref(), watch, output)?
        }
        Command::Events { follow, output } => events::events(&global, follow, output)?,
        Command::Control(command) => control::control(&global, command)?,
        Command::Reload(output) => control::reload(&global, output)?,
        Command::Report(output) => report::report(&global, output)?,
        Command::Waits(output) => waits::waits(&global, output)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "breaker-agent", &mut script);
            io::stdout().write_all(&script)?;
        }
        Command::Man { folder: None } => {
            clap_mangen::Man::new(Cli::command()).render(&mut io::stdout())?
        }
        Command::Man { folder: Some(folder) } => clap_mangen::generate_to(Cli::command(), folder)?,
        Command::SignalHelper => exec::signals::serve_as_helper()?,
        Command::GuardHelper => exec::helper::serve_as_helper().map_err(without_secrets)?,
        Command::SelfCheck => return Ok(selfcheck::dial().into()),
    }
    Ok(ExitCode::SUCCESS)
}
