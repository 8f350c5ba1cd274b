//! Starts the agent for one run of a job, wherever it can run.
//!
//! That is in this process if it has the privileges, and otherwise in a helper under sudo. With
//! `--retry` it is always in a helper, since an agent's threads and ports last as long as its process.

use std::{fs::File, io, net::Ipv4Addr, process::Command};

use anyhow::{Context, Result};
use nix::unistd::Uid;

use super::{
    guard::{Guard, Place},
    helper::{Helper, Launch},
};
use crate::{
    api::Findings,
    cli::args::Exec,
    config::{Config, Source},
    logging::origins_only,
};

/// Where the agent runs.
pub enum Watcher {
    Here(Box<Guard>),
    InHelper(Helper),
    Nowhere,
}

impl Watcher {
    /// With `--best-effort`, it also returns why the job is not guarded.
    pub async fn start(
        flags: &Exec,
        source: &Source,
        config: &Config,
    ) -> Result<(Self, Option<String>)> {
        let here = async |place| {
            let guard = Guard::start(flags, source.clone(), config.clone(), place).await?;
            anyhow::Ok(Self::Here(guard.into()))
        };
        let in_helper = |launch| Helper::start(launch).map(Self::InHelper);
        let with_sudo = |error: anyhow::Error| match Uid::effective().is_root() {
            true => Err(error),
            false => in_helper(Launch::Sudo).with_context(|| format!("{error:#}")),
        };
        let guarded = match flags.retry {
            0 => match Place::make(flags, config, None) {
                Ok(place) => here(place).await,
                Err(error) => with_sudo(error),
            },
            _ => in_helper(Launch::Plain).or_else(with_sudo),
        };
        let problem = match guarded {
            Err(error) if flags.best_effort => format!("{error:#}").replace('\n', " "),
            guarded => return Ok((guarded?, None)),
        };
        // Proxy ports need no privileges.
        let proxy = match config.upstreams.iter().any(|upstream| upstream.listen.is_some()) {
            false => None,
            true if flags.retry == 0 => here(Place::Unguarded).await.ok(),
            true => in_helper(Launch::ProxyOnly).ok(),
        };
        Ok((proxy.unwrap_or(Self::Nowhere), Some(origins_only(&problem))))
    }

    /// Tells `job` the proxy's ports, and returns the file through which it has to join its cgroup.
    pub fn admit(&self, job: &mut Command) -> io::Result<Option<File>> {
        let (ports, cgroup) = match self {
            Self::Here(guard) => (guard.ports(), guard.procs_file()?),
            Self::InHelper(helper) => (helper.ports.clone(), None),
            Self::Nowhere => return Ok(None),
        };
        for (upstream, mut port) in ports {
            if port.ip().is_unspecified() {
                port.set_ip(Ipv4Addr::LOCALHOST.into());
            }
            let name = upstream.replace(|c: char| !c.is_ascii_alphanumeric(), "_").to_uppercase();
            job.env(format!("BREAKER_PROXY_{name}"), format!("http://{port}"));
        }
        Ok(cgroup)
    }

    /// Waits for `job`, and meanwhile hands `on_news` the findings whenever they change. It returns
    /// the final ones, unless the agent ended first.
    pub async fn during<T>(
        &mut self,
        job: impl Future<Output = T>,
        mut on_news: impl FnMut(Findings),
    ) -> (T, Option<Findings>) {
        match self {
            Self::Here(guard) => {
                let (result, findings) = guard.during(job, on_news).await;
                (result, Some(findings))
            }
            Self::InHelper(helper) => helper.during(job, on_news).await,
            Self::Nowhere => {
                on_news(Findings::default());
                (job.await, Some(Findings::default()))
            }
        }
    }
}
