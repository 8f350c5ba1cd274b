//! `exec`

use std::{
    ffi::{CString, OsString},
    io::{ErrorKind, Write, stderr},
    os::unix::process::ExitStatusExt,
    process::{Command, ExitCode, ExitStatus},
};

use anyhow::{Context, Result};
use nix::{
    libc::SI_KERNEL,
    sys::{
        resource::{Resource, getrlimit},
        signal::{SigSet, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{Gid, Pid, Uid, User, getgrouplist},
};

use super::args::{AgentOptions, Global};
use crate::{
    agent::Agent,
    api,
    config::{CgroupChoice, Environment, Mode},
    kernel::{
        Scratch, cgroup, preflight,
        sys::{ChildSetup, Readable},
    },
    logging, task,
};

const PASSED_ON: [Signal; 6] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];
const SUMMARY_LINES: usize = 10;

pub fn exec(global: &Global, options: &AgentOptions, arguments: &[OsString]) -> Result<ExitCode> {
    let mut source = global.source(Mode::Exec, options.cgroup.clone())?;
    let mut config = source.load()?;
    let scratch = make_cgroup(config.kernel.cgroup.as_ref())?;
    if config.kernel.cgroup == Some(CgroupChoice::Pods) {
        // A DaemonSet's config also serves for a single job, which is no node.
        (source.cgroup, config.kernel.cgroup) =
            (Some(CgroupChoice::Host), Some(CgroupChoice::Host));
    }
    let mut command = Command::new(&arguments[0]);
    command.args(&arguments[1..]);
    let setup = ChildSetup {
        cgroup: scratch.as_ref().map(Scratch::door).transpose()?,
        open_files: getrlimit(Resource::RLIMIT_NOFILE).ok(),
        user: invoking_user(&source.environment, &mut command)?,
    };
    setup.apply_to(&mut command);

    // Before any thread starts, so that all inherit the mask and the signals wait in the descriptor.
    let signals: SigSet = PASSED_ON.into_iter().collect();
    signals.thread_block()?;
    let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let log = logging::start(options.log_format, options.log_level);
    let (code, summary) = task::runtime()?.block_on(async {
        let cgroup = scratch.as_ref().map(|scratch| scratch.path().to_owned());
        let mut agent = Agent::start(source, config, cgroup, options.workers).await?;
        anyhow::Ok(match tokio::process::Command::from(command).spawn() {
            Ok(child) => {
                let status = supervise(child, signals, &mut agent).await?;
                // As a shell reports it.
                (
                    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1),
                    summary(&agent),
                )
            }
            Err(error) => {
                let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
                (code, vec![format!("cannot run {:?}: {error}", arguments[0])])
            }
        })
    })?;
    drop(scratch);
    drop(log);
    summary.iter().for_each(|line| _ = writeln!(stderr(), "breaker-agent: {line}"));
    Ok(ExitCode::from(code as u8))
}

/// Under the chosen directory, or else under our own cgroup, so that its limits still hold.
fn make_cgroup(choice: Option<&CgroupChoice>) -> Result<Option<Scratch>> {
    if choice == Some(&CgroupChoice::Off) {
        return Ok(None);
    }
    preflight::privileges()?;
    let parents: Vec<_> = match choice {
        Some(directory @ CgroupChoice::Directory(_)) => {
            cgroup::resolve(directory)?.into_iter().collect()
        }
        _ => cgroup::Hierarchy::read()?.own().collect(),
    };
    let first = parents
        .first()
        .context("cannot find this process's own cgroup; name a writable one with --cgroup")?;
    let made = parents
        .iter()
        .map(|parent| Scratch::under(parent))
        .find(Result::is_ok)
        .unwrap_or_else(|| Scratch::under(first));
    made.map(Some).with_context(|| {
        format!(
            "`exec` makes a cgroup for the command, which takes write access to {} besides the two capabilities; \
             run it with sudo, in a privileged container, or in a cgroup delegated to this user",
            first.display()
        )
    })
}

/// The user who called sudo, if that is how we came to be root.
fn invoking_user(
    environment: &Environment,
    command: &mut Command,
) -> Result<Option<(Uid, Gid, Vec<Gid>)>> {
    let id = |name| environment.get(name).and_then(|id| id.parse().ok());
    let (Some(uid), Some(gid)) =
        (id("SUDO_UID").map(Uid::from_raw), id("SUDO_GID").map(Gid::from_raw))
    else {
        return Ok(None);
    };
    if !Uid::effective().is_root() || uid.is_root() {
        return Ok(None);
    }
    let mut groups = vec![gid];
    if let Some(user) = User::from_uid(uid)? {
        groups = getgrouplist(&CString::new(user.name.as_str())?, gid)?;
        command.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
    }
    Ok(Some((uid, gid, groups)))
}

async fn supervise(
    mut child: tokio::process::Child,
    signals: SignalFd,
    agent: &mut Agent,
) -> Result<ExitStatus> {
    let pid = Pid::from_raw(child.id().context("the command has no process id")? as i32);
    let signalled = Readable::of(&signals)?;
    loop {
        tokio::select! {
            status = child.wait() => return Ok(status?),
            trigger = agent.next_trigger() => agent.reload(trigger),
            () = signalled.arrival() => {
                while let Some(info) = signals.read_signal()? {
                    let signal = Signal::try_from(info.ssi_signo as i32)?;
                    // A key on the terminal reaches the command by itself, and a second Ctrl-C often means "force".
                    let typed = info.ssi_code == SI_KERNEL && matches!(signal, Signal::SIGINT | Signal::SIGQUIT);
                    if !typed {
                        _ = kill(pid, signal);
                    }
                }
            }
        }
    }
}

fn summary(agent: &Agent) -> Vec<String> {
    if !agent.saw_connection() {
        return vec!["saw no TCP connection from the command; work that it hands to a daemon, such as dockerd, is not guarded".into()];
    }
    let status = agent.engine.status();
    let events = agent.engine.recent_events();
    // By now the circuit may have closed again, so the reason is that of its last opening.
    let why = |target: &str, circuit: &api::Circuit| {
        let opening = events.iter().rfind(|event| {
            event.to == Some(api::State::Open) && event.target.as_deref() == Some(target)
        });
        opening.map_or(&circuit.reason, |event| &event.reason).clone()
    };
    let count =
        |count: u64, what: &str| format!("{count} {what}{}", if count == 1 { "" } else { "s" });
    let mut lines = Vec::new();
    let mut listed = std::collections::BTreeMap::new();
    for upstream in &status.upstreams {
        let endpoint = &upstream.endpoints[0];
        if upstream.rejected > 0 {
            let why = why(&format!("{}:{}", upstream.name, endpoint.url), &endpoint.circuit);
            lines.push(format!(
                "rejected {} for {}: {why}",
                count(upstream.rejected, "request"),
                upstream.name
            ));
        }
        for address in upstream.endpoints.iter().flat_map(|endpoint| &endpoint.addresses) {
            listed.entry(address.address).or_insert((address, format!(" ({})", upstream.name)));
        }
    }
    for (address, name) in
        listed.into_values().chain(status.discovered.iter().map(|address| (address, String::new())))
    {
        if address.refused > 0 {
            let why = why(&address.address.to_string(), &address.circuit);
            lines.push(format!(
                "refused {} to {}{name}: {why}",
                count(address.refused, "connection"),
                address.address
            ));
        }
    }
    if lines.len() > SUMMARY_LINES {
        let more = lines.split_off(SUMMARY_LINES).len();
        lines.push(format!("and {more} more"));
    }
    lines
}
