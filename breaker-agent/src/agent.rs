//! Wires the parts together, and keeps them in step with the config.

use std::{future::pending, num::NonZero, path::PathBuf, rc::Rc, sync::Arc, time::Duration};

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    sync::mpsc,
    task::spawn_local,
    time::{Interval, MissedTickBehavior, interval, timeout},
};

use crate::{
    admin::{Admin, Doors, ReloadRequest},
    api::Done,
    config::{CgroupChoice, Config, Source},
    dns::Dns,
    engine::{Attachment, Engine, Resolution},
    kernel::{self, Hooks, Loaded, Plan},
    pods::Pods,
    probe::Probes,
    proxy::{Bound, Proxy},
    task::Task,
    watch::FileWatch,
};

/// Names that take longer to look up are guarded from when they arrive.
const FIRST_LOOKUPS: Duration = Duration::from_secs(2);
const FILE_POLL: Duration = Duration::from_millis(500);
/// A worker handles tens of thousands of requests a second, and each has pools of its own.
const MAX_DEFAULT_WORKERS: usize = 4;

pub struct Agent {
    pub engine: Arc<Engine>,
    source: Source,
    hooks: Option<Hooks>,
    proxy: Proxy,
    dns: Dns,
    probes: Probes,
    pods: Option<Pods>,
    admin: Rc<Admin>,
    reloads: mpsc::Receiver<ReloadRequest>,
    file: Option<(FileWatch, Interval)>,
    _tasks: Vec<Task>,
}

/// Why to reload. It holds whoever waits for the result.
pub struct Trigger(pub Option<ReloadRequest>);

impl Agent {
    /// Returns when the hooks are live and the ports are open.
    pub async fn start(
        source: Source,
        config: Config,
        cgroup: Option<PathBuf>,
        workers: Option<NonZero<usize>>,
    ) -> Result<Self> {
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        raise_open_files();
        let doors = Doors::open(&config.admin)?;
        let per_pod = config.kernel.cgroup == Some(CgroupChoice::Pods);
        let plan = Plan { cgroup, per_pod, interfaces: config.kernel.xdp.clone() };
        let (hooks, maps, reports) = match kernel::start(&plan)? {
            Some(Loaded { hooks, maps, reports, own_sockets }) => {
                (Some(hooks), Some((maps, own_sockets)), Some(reports))
            }
            None => (None, None, None),
        };
        let attachment = Attachment {
            cgroup: plan.cgroup.as_ref().map(|path| path.display().to_string()),
            per_pod,
            interfaces: hooks.as_ref().map(|hooks| hooks.interfaces.clone()).unwrap_or_default(),
        };
        let config = Arc::new(config);
        let engine = Arc::new(Engine::new(config.clone(), maps, attachment));
        let (reload_requests, reloads) = mpsc::channel(1);
        let (admin, mut tasks) = doors.serve(engine.clone(), reload_requests);
        let driven = engine.clone();
        tasks.push(spawn_local(async move { driven.drive(reports).await }).into());

        // The standard library's count respects the cgroup's CPU limit.
        let usual_workers = || {
            std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_DEFAULT_WORKERS)
        };
        let mut agent = Self {
            proxy: Proxy::new(engine.clone(), workers.map_or_else(usual_workers, NonZero::get)),
            dns: Dns::new(engine.clone()),
            probes: Probes::new(engine.clone()),
            pods: match plan.cgroup.as_deref().filter(|_| per_pod) {
                Some(root) => Some(Pods::new(engine.clone(), root, &source.environment).await?),
                None => None,
            },
            file: source.path.as_deref().map(|path| {
                let mut ticks = interval(FILE_POLL);
                ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
                (FileWatch::new(path), ticks)
            }),
            engine,
            source,
            hooks,
            admin,
            reloads,
            _tasks: tasks,
        };
        let bound = agent.proxy.bind(&config)?;
        agent.follow(&config, bound);
        _ = timeout(FIRST_LOOKUPS, agent.first_lookups()).await;
        kernel::sys::release_free_memory();
        agent.admin.ready.set(true);
        Ok(agent)
    }

    /// Brings every part in step with the engine's config.
    fn follow(&mut self, config: &Config, bound: Bound) {
        self.proxy.serve(bound);
        self.dns.follow(config);
        self.probes.follow();
        if let Some(pods) = &mut self.pods {
            pods.follow(&config.kubernetes);
        }
    }

    async fn first_lookups(&self) {
        for upstream in self.engine.upstreams() {
            for endpoint in upstream.routing.load_full().endpoints.iter() {
                _ = endpoint
                    .live
                    .resolution
                    .subscribe()
                    .wait_for(|resolution| *resolution != Resolution::Pending)
                    .await;
            }
        }
    }

    /// Waits until somebody asks for a reload, or the file changes.
    pub async fn next_trigger(&mut self) -> Trigger {
        let change = async {
            let Some((file, ticks)) = &mut self.file else { return pending().await };
            while !file.has_settled_anew() {
                ticks.tick().await;
            }
        };
        tokio::select! {
            Some(request) = self.reloads.recv() => Trigger(Some(request)),
            () = change => Trigger(None),
        }
    }

    pub fn reload(&mut self, Trigger(request): Trigger) {
        if let Some((file, _)) = &mut self.file {
            file.mark_read();
        }
        let result = self.try_reload().map_err(|error| format!("{error:#}"));
        self.engine.on_reload(&result);
        kernel::sys::release_free_memory();
        if let Some(request) = request {
            _ = request.send(result);
        }
    }

    /// All that can fail comes before the first change.
    fn try_reload(&mut self) -> Result<Done> {
        let mut config = self.source.load()?;
        let mut notes = std::mem::take(&mut config.warnings);
        notes.extend(keep_what_needs_a_restart(&mut config, &self.engine.config()));
        let bound = self.proxy.bind(&config)?;
        let config = Arc::new(config);
        self.engine.configure(config.clone());
        self.follow(&config, bound);
        let message =
            self.source.path.as_ref().map_or("there is no config file to reload".into(), |path| {
                format!("reloaded {}", path.display())
            });
        Ok(Done { message, notes })
    }

    pub fn saw_connection(&self) -> bool {
        self.engine.saw_connect() || self.proxy.saw_connection()
    }

    /// Stops refusing at once, then lets running requests finish.
    pub async fn drain(&mut self) {
        self.admin.ready.set(false);
        self.hooks = None;
        self.reloads.close();
        if timeout(self.engine.config().limits.drain_timeout, self.proxy.drain()).await.is_err() {
            tracing::warn!("limits.drain_timeout is over, so the remaining connections are cut");
        }
    }
}

/// Puts the running values back, and says which those are.
fn keep_what_needs_a_restart(new: &mut Config, running: &Config) -> Vec<String> {
    fn keep<T: Clone + PartialEq>(key: &str, new: &mut T, running: &T) -> Option<String> {
        (std::mem::replace(new, running.clone()) != *running)
            .then(|| format!("{key} has changed, but that needs a restart"))
    }
    let notes = [
        keep("kernel.cgroup", &mut new.kernel.cgroup, &running.kernel.cgroup),
        keep("kernel.xdp", &mut new.kernel.xdp, &running.kernel.xdp),
        keep("admin.listen", &mut new.admin.listen, &running.admin.listen),
        keep("admin.socket", &mut new.admin.socket, &running.admin.socket),
    ];
    notes.into_iter().flatten().collect()
}

/// The usual soft limit of 1,024 is for programs that use `select`.
fn raise_open_files() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}
