//! An agent that lasts for one job, and the cgroup that is made for that job.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
    net::SocketAddr,
    path::PathBuf,
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep_until};

use crate::{
    agent::Agent,
    api::Findings,
    bpf::{
        TemporaryCgroup, cgroup,
        limits::{self, Limits},
        preflight,
    },
    cli::args::Exec,
    config::{CgroupChoice, Config, Source},
    observe,
};

/// How often the findings are looked at for news, and so how far a report on disk may lag.
const NEWS_INTERVAL: Duration = Duration::from_secs(1);

/// The proxy's ports, by the upstream's name.
pub type Ports = BTreeMap<String, SocketAddr>;

pub enum Place {
    /// The job's cgroup, and the one that the hooks go on.
    Guarded(TemporaryCgroup, PathBuf),
    /// `--cgroup off`
    Off,
    /// The hooks could not be attached, so only the proxy runs.
    Unguarded,
}

impl Place {
    /// Under the chosen directory, or else under the cgroup that the job comes from, so that its
    /// limits still hold. That is the adopted process's, the `launcher`'s or our own.
    pub fn make(flags: &Exec, config: &Config, launcher: Option<u32>) -> Result<Self> {
        let choice = config.kernel.cgroup.as_ref();
        if choice == Some(&CgroupChoice::Off) {
            return Ok(Self::Off);
        }
        preflight::privileges()?;
        let newcomer = flags.adopt.or(launcher).unwrap_or(std::process::id());
        let hierarchy = cgroup::Hierarchy::around(newcomer)?;
        let own: Vec<_> = hierarchy.own().map(|own| limits::origin(&own).to_owned()).collect();
        let chosen = match choice {
            Some(directory @ CgroupChoice::Directory(_)) => cgroup::resolve(directory)?,
            _ => None,
        };
        let whole = chosen.clone().filter(|_| flags.whole_cgroup);
        // A job that is inside the guarded directory already has no reason to leave its cgroup.
        let inside =
            own.iter().filter(|own| whole.as_ref().is_some_and(|top| own.starts_with(top)));
        let parents =
            chosen.map_or(own.clone(), |chosen| inside.cloned().chain([chosen]).collect());
        let first = parents
            .first()
            .context("cannot find this process's own cgroup; name a writable one with --cgroup")?;
        let mut tries = parents.iter().map(|parent| TemporaryCgroup::under(parent));
        let mut temporary = tries.find(Result::is_ok).unwrap_or_else(|| TemporaryCgroup::under(first)).with_context(|| {
            format!(
                "`exec` makes a cgroup for the command, which takes write access to {} besides the two capabilities; \
                 run it with sudo, in a privileged container, or in a cgroup delegated to this user",
                first.display()
            )
        })?;
        let parent = temporary.home.clone();
        if let (false, Some(home)) = (own.contains(&parent), own.first()) {
            temporary.home = home.clone();
        }
        let left_behind = temporary.home.ancestors().take_while(|above| !parent.starts_with(above));
        Limits::tightest(left_behind.chain([&*parent, &*temporary.home]))
            .pass_down(&parent, temporary.path())
            .with_context(|| {
                format!("cannot give the job's cgroup the limits of {}", temporary.home.display())
            })?;
        for pid in launcher.into_iter().chain(flags.adopt) {
            let moved = temporary
                .procs_file()
                .and_then(|mut procs| procs.write_all(pid.to_string().as_bytes()));
            moved.with_context(|| format!("cannot move process {pid} into the job's cgroup"))?;
        }
        let hooked = whole.unwrap_or_else(|| temporary.path().to_owned());
        Ok(Self::Guarded(temporary, hooked))
    }
}

pub struct Guard {
    agent: Agent,
    place: Place,
}

impl Guard {
    pub async fn start(
        flags: &Exec,
        mut source: Source,
        mut config: Config,
        place: Place,
    ) -> Result<Self> {
        if config.kernel.cgroup == Some(CgroupChoice::Pods) {
            // A DaemonSet's config also serves for a single job, which is no node.
            (source.cgroup, config.kernel.cgroup) =
                (Some(CgroupChoice::Host), Some(CgroupChoice::Host));
        }
        if let Place::Unguarded = place {
            config.kernel.xdp.clear();
        }
        let hooked =
            if let Place::Guarded(_, hooked) = &place { Some(hooked.clone()) } else { None };
        Ok(Self {
            agent: Agent::start(source, config, hooked, flags.options.workers).await?,
            place,
        })
    }

    /// The job joins its cgroup through it.
    pub fn procs_file(&self) -> io::Result<Option<File>> {
        let Place::Guarded(temporary, _) = &self.place else { return Ok(None) };
        temporary.procs_file().map(Some)
    }

    pub fn ports(&self) -> Ports {
        let listed = self.agent.catalog().listed.iter();
        listed.filter_map(|it| Some((it.config.name.clone(), it.upstream.port()?))).collect()
    }

    /// Keeps the agent going until `job` ends, and returns the final findings. `on_news` gets them
    /// before the job is first polled, and whenever they have changed.
    pub async fn during<T>(
        &mut self,
        job: impl Future<Output = T>,
        mut on_news: impl FnMut(Findings),
    ) -> (T, Findings) {
        let (mut job, mut told) = (pin!(job), None);
        loop {
            let findings = self.findings().await;
            if told.replace(findings.clone()).as_ref() != Some(&findings) {
                on_news(findings);
            }
            let due = Instant::now() + NEWS_INTERVAL;
            loop {
                tokio::select! {
                    result = &mut job => return (result, self.findings().await),
                    chore = self.agent.next_chore() => self.agent.attend(chore).await,
                    () = sleep_until(due) => break,
                }
            }
        }
    }

    async fn findings(&self) -> Findings {
        let seen = observe::findings(&*self.agent.snapshot().await);
        Findings {
            guarded: matches!(self.place, Place::Guarded(..)),
            saw_connection: seen.saw_connection || self.agent.proxy_saw_connection(),
            ..seen
        }
    }
}
