//! `kubectl breaker`, which is this program under the name `kubectl-breaker`.
//!
//! It talks only to the API server, with the user's own rights. It reads each agent through the
//! server's proxy to pods, and gives commands by writing the ConfigMap that every agent watches.

mod agents;
mod commands;
mod lists;
mod merge;
mod report;
mod status;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use kube::config::{KubeConfigOptions, Kubeconfig};

use crate::{
    cli::{
        args::{Control, Output},
        text,
    },
    config, task,
};

const NAME: &str = "kubectl-breaker";

/// See and control the circuit breakers on all of a cluster's nodes
#[derive(Debug, Parser)]
#[command(
    name = NAME,
    bin_name = "kubectl breaker",
    version,
    after_help = "\
Examples:
  kubectl breaker status
  kubectl breaker status web.shop
  kubectl breaker waits
  kubectl breaker force open shop/web-7d4b9c8f6d-x2k9p --for 1h
  kubectl breaker pause --for 1h --reason 'false alarm'
  kubectl breaker force closed web.shop"
)]
struct Plugin {
    /// The namespace that the agents run in [default: look in all]
    #[arg(long, short, global = true)]
    namespace: Option<String>,
    /// The kubeconfig's context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// [env: KUBECONFIG]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Show what is down on any node, or explain one target
    Status {
        /// name, name:url, ip:port, a host name, service.namespace or namespace/pod
        target: Option<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Show what has happened on every node, oldest first
    Events {
        /// Keep showing new events
        #[arg(long, short)]
        follow: bool,
        #[command(flatten)]
        output: Output,
    },
    /// List the connections that pods are waiting on, the longest first
    Waits(Output),
    /// Say what enforcing would have saved and harmed, for each upstream, Service and outside host
    Report(Output),
    #[command(flatten)]
    Control(Control),
}

pub fn is_called_as_plugin() -> bool {
    std::env::args_os().next().is_some_and(|it| Path::new(&it).ends_with(NAME))
}

pub fn main() -> Result<()> {
    // The commands' own examples are for one agent.
    let parser = Plugin::command().mut_subcommands(|it| it.after_help(None::<&str>));
    let plugin = Plugin::from_arg_matches(&parser.get_matches())?;
    _ = config::crypto().install_default();
    task::runtime()?.block_on(async {
        let client = connect(&plugin).await.context("cannot use the kubeconfig")?;
        let fleet = agents::Agents::find(client, plugin.namespace.as_deref()).await?;
        match plugin.command {
            Command::Status { target: None, output } => status::status(&fleet, output).await,
            Command::Status { target: Some(target), output } => {
                status::explain(&fleet, &target, output).await
            }
            Command::Events { follow, output } => lists::events(&fleet, follow, output).await,
            Command::Report(output) => report::report(&fleet, output).await,
            Command::Waits(output) => lists::waits(&fleet, output).await,
            Command::Control(command) => {
                let output = command.output();
                text::print_done(&commands::give(&fleet, command).await?, output.json)
            }
        }
    })
}

async fn connect(Plugin { context, kubeconfig, .. }: &Plugin) -> Result<kube::Client> {
    let options = KubeConfigOptions { context: context.clone(), ..KubeConfigOptions::default() };
    let mut access = match (kubeconfig, context) {
        (Some(path), _) => {
            kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
        }
        (None, Some(_)) => kube::Config::from_kubeconfig(&options).await?,
        (None, None) => kube::Config::infer().await?,
    };
    (access.connect_timeout, access.read_timeout) =
        (Some(agents::TIMEOUT), Some(agents::TIMEOUT * 6));
    Ok(access.try_into()?)
}
