//! Commands and flags. Help, completions and the man page are made from these.

use std::{
    ffi::{OsStr, OsString},
    num::NonZero,
    path::PathBuf,
    time::Duration,
};

use breaker_core::HostPattern;
use clap::{Arg, Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::{
    api::Forced,
    bpf::selfcheck,
    config::{CgroupChoice, Environment, FromText, MaxWait, Mode, Seconds, Source},
    logging,
};

/// The hidden subcommand that `exec` starts beside its job.
pub const SIGNAL_HELPER: &str = "signal-helper";
/// The hidden subcommand that `exec` starts to run the agent in another process, as under sudo.
pub const GUARD_HELPER: &str = "guard-helper";

/// The user asked for something that cannot be meant. It exits with 2, like a wrong config.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

/// A circuit breaker for Linux: when an upstream dies, the kernel refuses new connections to it
#[derive(Debug, Parser)]
#[command(
    name = "breaker-agent",
    version,
    after_help = "\
Examples:
  breaker-agent exec -- make                      Guard one job, with no config
  breaker-agent run --config breaker.toml         Run the agent
  breaker-agent status 192.0.2.7:443              Why was this refused?
  breaker-agent pause                             Stop refusing, at once

Exit status: 0 done, 1 failed, 2 wrong usage or config."
)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The config file [env: BREAKER_CONFIG]
    #[arg(long, short, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The control socket [env: BREAKER_SOCKET] [default: /run/breaker/admin.sock]
    #[arg(long, global = true, value_name = "PATH")]
    socket: Option<PathBuf>,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run the agent in the foreground. SIGHUP reloads, and SIGTERM drains
    #[command(after_help = "\
Examples:
  sudo breaker-agent run --config breaker.toml --cgroup /sys/fs/cgroup/ci.slice
  breaker-agent run --config breaker.toml --cgroup off      The proxy alone, unprivileged")]
    Run {
        #[command(flatten)]
        options: AgentOptions,
        /// After SIGTERM, take new requests for this long, while a load balancer drops the agent
        #[arg(long, value_name = "DURATION", env = "BREAKER_SHUTDOWN_DELAY", default_value = "0", value_parser = seconds::<0>)]
        shutdown_delay: Duration,
    },
    /// Run one command under the breaker, in a cgroup made for it, and exit with its status
    #[command(after_help = "\
Examples:
  breaker-agent exec -- make                                Guard whatever it connects to
  breaker-agent exec --best-effort --report outages.md -- make
  breaker-agent exec --retry 2 --mirror npm=https://a.example.com/npm,https://b.example.com -- npm ci

Without privileges it calls sudo for the hooks alone. The command runs as you, in your environment.")]
    Exec(Exec),
    /// Validate the config, and print each endpoint's effective policy
    #[command(after_help = "Example:\n  breaker-agent check --config breaker.toml")]
    Check {
        #[command(flatten)]
        cgroup: Cgroup,
        #[command(flatten)]
        output: Output,
    },
    /// Say whether this machine can enforce, and what to do if not
    #[command(after_help = "Example:\n  sudo breaker-agent doctor --config breaker.toml")]
    Doctor {
        #[command(flatten)]
        cgroup: Cgroup,
        #[command(flatten)]
        output: Output,
    },
    /// Show every circuit, or explain one target
    #[command(after_help = "\
Examples:
  breaker-agent status --watch
  breaker-agent status npm
  breaker-agent status 192.0.2.7:443      Why was this refused, and for which processes?")]
    Status {
        /// name, name:url, ip:port or a host name
        target: Option<String>,
        /// Keep it live
        #[arg(long, short)]
        watch: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Say whether it is safe to enforce: what would have been stopped, and how much of it succeeded
    #[command(after_help = "Example:\n  breaker-agent report --json | jq .verdict")]
    Report(Output),
    /// List what guarded programs have been waiting for, for 5 s or more
    #[command(after_help = "Example:\n  breaker-agent waits      Why is my job stuck?")]
    Waits(Output),
    /// Show recent transitions, with their reasons
    #[command(after_help = "Example:\n  breaker-agent events --follow --json | jq .reason")]
    Events {
        /// Wait for more
        #[arg(long, short)]
        follow: bool,
        #[command(flatten)]
        output: Output,
    },
    #[command(flatten)]
    Control(Control),
    /// Read the config again. If it is broken, the old one runs on
    Reload(Output),
    /// Print shell completions
    #[command(after_help = "Example:\n  source <(breaker-agent completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Print the man page, or write one for each command into a folder
    #[command(after_help = "Example:\n  breaker-agent man | man -l -")]
    Man { folder: Option<PathBuf> },
    #[command(name = selfcheck::SUBCOMMAND, hide = true)]
    SelfCheck,
    #[command(name = SIGNAL_HELPER, hide = true)]
    SignalHelper,
    #[command(name = GUARD_HELPER, hide = true)]
    GuardHelper,
}

#[derive(Debug, Args)]
pub struct Exec {
    #[command(flatten)]
    pub options: AgentOptions,
    /// Write what failed to this file: JSON, or Markdown if it ends in .md. It may be repeated
    #[arg(long = "report", value_name = "FILE")]
    pub reports: Vec<PathBuf>,
    /// Point a tool at the first of these URLs that works. The tool is pip, uv, npm, pnpm, yarn, go,
    /// conda, maven, or a VARIABLE that takes a URL. It may be repeated
    // They stay text here, since clap would repeat their credentials in a complaint.
    #[arg(long = "mirror", value_name = "TOOL=URL[,URL...]")]
    pub mirrors: Vec<String>,
    /// Run the command again, up to N times, if it failed during an outage. Each time it first waits
    /// for the upstream or another mirror
    #[arg(long, value_name = "N", default_value = "0", value_parser = clap::value_parser!(u8).range(..=100))]
    pub retry: u8,
    /// End a connection that is waited on and makes no progress for this long. With NAME=, only
    /// those to that host. It may be repeated
    #[arg(long = "max-wait", value_name = "[NAME=]DURATION", value_delimiter = ',', value_parser = MaxWait::from_text)]
    max_waits: Vec<MaxWait>,
    /// Report what failed and what would have been refused, and stop nothing
    #[arg(long)]
    observe: bool,
    /// If the hooks cannot be attached, warn and run the command unguarded
    #[arg(long)]
    pub best_effort: bool,
    /// Also guard this process, and those that it starts, until the command ends
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(u32).range(2..))]
    pub adopt: Option<u32>,
    /// Guard all that runs in the directory that --cgroup names, such as a Docker daemon
    #[arg(long)]
    pub whole_cgroup: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

impl Exec {
    /// Where the job's config comes from. `variables` are the launcher's.
    pub fn source(
        &self,
        global: &Global,
        mut variables: Vec<(String, String)>,
    ) -> anyhow::Result<Source> {
        variables.extend(self.observe.then(|| ("BREAKER_OBSERVE_ONLY".into(), "true".into())));
        let environment = variables.into_iter().collect();
        Ok(Source {
            environment,
            max_waits: self.max_waits.clone(),
            ..self.options.source(global, Mode::Exec)?
        })
    }
}

#[derive(Debug, Subcommand)]
pub enum Control {
    /// Hold a circuit open or closed, against traffic and probes, until reset
    #[command(after_help = "\
Examples:
  breaker-agent force closed npm                  Let everything by to all its addresses
  breaker-agent force open 192.0.2.7:443 --for 10m --reason 'disk swap'")]
    Force {
        #[arg(ignore_case = true)]
        state: Forced,
        /// name, name:url or ip:port
        target: String,
        #[command(flatten)]
        terms: HoldTerms,
        #[command(flatten)]
        output: Output,
    },
    /// Return a circuit to automatic and closed
    #[command(after_help = "Example:\n  breaker-agent reset npm:https://npm.example.com")]
    Reset {
        /// name, name:url or ip:port
        target: String,
        #[command(flatten)]
        output: Output,
    },
    /// Stop nothing until resume. The switch in the config is `observe_only = true`
    #[command(after_help = "Example:\n  breaker-agent pause --for 1h --reason 'false alarm'")]
    Pause {
        #[command(flatten)]
        terms: HoldTerms,
        #[command(flatten)]
        output: Output,
    },
    /// Enforce again after a pause
    Resume(Output),
}

impl Control {
    pub fn output(&self) -> Output {
        match *self {
            Self::Force { output, .. }
            | Self::Reset { output, .. }
            | Self::Pause { output, .. }
            | Self::Resume(output) => output,
        }
    }
}

#[derive(Debug, Args)]
pub struct HoldTerms {
    /// End it after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = seconds::<1>)]
    pub lasts: Option<Duration>,
    /// Why, for whoever finds it later
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
}

impl HoldTerms {
    pub fn millis(&self) -> Option<u64> {
        self.lasts.map(|lasts| lasts.as_millis() as u64)
    }
}

fn seconds<const LEAST: u64>(text: &str) -> Result<Duration, String> {
    Seconds::<LEAST>::from_text(text).map(|seconds| seconds.0)
}

#[derive(Clone, Copy, Debug, Args)]
pub struct Output {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Debug, Default, Args)]
pub struct Cgroup {
    /// Whose connections to guard: pod, pods, host, off, or a cgroup v2 directory [env: BREAKER_CGROUP]
    #[arg(long, value_parser = CgroupChoice::from_text)]
    cgroup: Option<CgroupChoice>,
}

#[derive(Debug, Args)]
pub struct AgentOptions {
    #[command(flatten)]
    cgroup: Cgroup,
    /// Never refuse this address, CIDR or host name, with or without a port. It may be repeated
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = HostPattern::from_text)]
    never_refuse: Vec<HostPattern>,
    /// Proxy threads [default: the CPUs that the cgroup's limit allows, at most 4]
    #[arg(long, value_name = "N", env = "BREAKER_WORKERS", value_parser = parse_workers)]
    pub workers: Option<NonZero<usize>>,
    #[arg(
        long,
        value_name = "FORMAT",
        env = "BREAKER_LOG_FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    pub log_format: logging::Format,
    /// error, warn, info or debug. debug includes the hooks' own lines
    #[arg(long, value_name = "LEVEL", env = "BREAKER_LOG_LEVEL", default_value = "info")]
    pub log_level: tracing::Level,
}

fn parse_workers(text: &str) -> Result<NonZero<usize>, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|count: &NonZero<usize>| count.get() <= 256)
        .ok_or("use a whole number from 1 to 256".into())
}

impl Cli {
    /// As everywhere, an empty variable counts as unset.
    pub fn of(arguments: impl IntoIterator<Item = OsString>) -> Self {
        let unless_empty = |flag: Arg| match flag.get_env().and_then(OsStr::to_str) {
            Some(name) if std::env::var(name).is_ok_and(|value| value.trim().is_empty()) => {
                flag.env(None)
            }
            _ => flag,
        };
        let command = Self::command().mut_subcommands(|command| command.mut_args(unless_empty));
        Self::from_arg_matches(&command.get_matches_from(arguments))
            .unwrap_or_else(|error| error.exit())
    }
}

impl AgentOptions {
    pub fn source(&self, global: &Global, mode: Mode) -> anyhow::Result<Source> {
        let never_refuse = self.never_refuse.clone();
        Ok(Source { never_refuse, ..global.source(mode, self.cgroup.clone())? })
    }
}

impl Global {
    pub fn source(&self, mode: Mode, flag: Cgroup) -> anyhow::Result<Source> {
        let environment = Environment::of_process();
        let variable = environment
            .get("BREAKER_CGROUP")
            .filter(|_| flag.cgroup.is_none())
            .map(CgroupChoice::from_text)
            .transpose();
        let variable = variable
            .map_err(|why| UsageError(format!("environment variable BREAKER_CGROUP: {why}")))?;
        Ok(Source {
            path: self.config.clone().or(environment.get("BREAKER_CONFIG").map(PathBuf::from)),
            socket: self.socket.clone().or(environment.get("BREAKER_SOCKET").map(PathBuf::from)),
            cgroup: flag.cgroup.or(variable),
            socket_is_inherited: self.socket.is_none()
                && environment.get("BREAKER_SOCKET").is_some(),
            never_refuse: Vec::new(),
            max_waits: Vec::new(),
            mode,
            environment,
        })
    }
}
