//! `exec`

pub mod signals;
mod summary;

use std::{
    ffi::{CString, OsString},
    io::ErrorKind,
    os::unix::process::ExitStatusExt,
    process::{Command, ExitCode, ExitStatus},
};

use anyhow::{Context, Result};
use nix::{
    sys::resource::{Resource, getrlimit},
    unistd::{Gid, Pid, Uid, User, getgrouplist},
};
use signals::Signals;

use super::args::{AgentOptions, Global};
use crate::{
    agent::Agent,
    bpf::{
        Scratch, cgroup, preflight,
        sys::{self, ChildSetup},
    },
    config::{CgroupChoice, Environment, Mode},
    logging, task,
};

pub fn exec(global: &Global, options: &AgentOptions, arguments: &[OsString]) -> Result<ExitCode> {
    let mut source = options.source(global, Mode::Exec)?;
    let mut config = source.load()?;
    let scratch = make_cgroup(config.kernel.cgroup.as_ref())?;
    if config.kernel.cgroup == Some(CgroupChoice::Pods) {
        // A DaemonSet's config also serves for a single job, which is no node.
        (source.cgroup, config.kernel.cgroup) =
            (Some(CgroupChoice::Host), Some(CgroupChoice::Host));
    }
    let mut command = Command::new(&arguments[0]);
    command.args(&arguments[1..]);
    let (signals, mut helper) = Signals::block()?;
    let setup = ChildSetup {
        cgroup: scratch.as_ref().map(Scratch::procs_file).transpose()?,
        open_files: getrlimit(Resource::RLIMIT_NOFILE).ok(),
        user: invoking_user(&source.environment, &mut command)?,
        signal_mask: Some(signals.inherited_mask),
        // SIGKILL cannot be passed on, and whoever sends it means the job.
        dies_with: Some(Pid::this()),
    };
    setup.apply_to(&mut command);

    let log = logging::start(options.log_format, options.log_level)?;
    let (status, summary) = task::runtime()?.block_on(async {
        let cgroup = scratch.as_ref().map(|scratch| scratch.path().to_owned());
        let mut agent = Agent::start(source, config, cgroup, options.workers).await?;
        let mut job = match signals.spawn(command) {
            Ok(job) => job,
            Err(error) => {
                // These are the statuses that a shell gives.
                let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
                let complaint = format!("cannot run {:?}: {error}", arguments[0]);
                return Ok((ExitStatus::from_raw(code << 8), vec![complaint]));
            }
        };
        loop {
            tokio::select! {
                status = job.wait() => return anyhow::Ok((status?, summary::summary(&agent).await)),
                chore = agent.next_chore() => agent.attend(chore).await,
            }
        }
    })?;
    _ = helper.kill().and_then(|()| helper.wait());
    drop(scratch);
    summary.iter().for_each(|line| log.print(&format!("breaker-agent: {line}")));
    drop(log);
    // A shell leaves its loop on Ctrl-C only if its child died of the signal.
    status.signal().into_iter().for_each(sys::die_of);
    Ok(ExitCode::from(status.code().or(status.signal().map(|it| 128 + it)).unwrap_or(1) as u8))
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
