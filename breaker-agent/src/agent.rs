//! Wires the parts together, and keeps them in step with the config and with the guarded cgroup.
//!
//! This runs on the main thread, beside the sources and the proxy's accepting. Whatever may wait on
//! a disk, such as reading the config or certificates, happens here and not in the control loop.

use std::{
    num::NonZero,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    utsname::uname,
};
use tokio::{
    sync::{mpsc, watch},
    time::{Interval, MissedTickBehavior, interval, sleep, timeout},
};

use crate::{
    api::Done,
    bpf::{self, Hooks, Inspection, Loaded, Placement, cgroup},
    checks::Probes,
    config::{CgroupChoice, Config, Source},
    control,
    event::{Event, Events},
    net::Dialer,
    observe::{FlushOnDrop, Listeners, Reload, SaveOnDrop, Shared, SocketFile, StateFile, Webhook},
    proxy::{Bound, Proxy},
    routes::Catalog,
    snapshot::{Attachment, Part, Snapshot},
    sources::{Dns, FileWatch, connections, kubernetes},
};

/// Names that take longer to look up are guarded from when they arrive.
const FIRST_LOOKUPS: Duration = Duration::from_secs(2);
/// How often the config file and the guarded cgroup are looked at.
const POLL: Duration = Duration::from_millis(500);
/// A worker handles tens of thousands of requests a second, and each has pools of its own.
const MAX_DEFAULT_WORKERS: usize = 4;

pub struct Agent {
    source: Source,
    catalog: Arc<Catalog>,
    events: Events,
    /// The running config, and whether the agent is ready, for the admin port.
    config: watch::Sender<Arc<Config>>,
    ready: watch::Sender<bool>,
    hooks: Option<Hooks>,
    /// The guarded cgroup, and the id of the one that the hooks are on.
    cgroup: Option<(PathBuf, u64)>,
    /// What packets are to be looked at for, and whether that has last failed.
    inspection: Inspection,
    inspection_fails: bool,
    proxy: Proxy,
    dns: Dns,
    probes: Probes,
    file: Option<FileWatch>,
    /// The last reload's error, and when to try again. Its cause may lie outside the file.
    failed: Option<(String, Instant)>,
    reloads: mpsc::Receiver<Reload>,
    polls: Interval,
    _socket: Option<SocketFile>,
    _last_save: Option<SaveOnDrop>,
    _last_post: FlushOnDrop,
}

/// Something for [`Agent::attend`] to do.
pub enum Chore {
    /// It holds whoever waits for the result.
    Reload(Option<Reload>),
    Poll,
}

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
        let file = source.path.as_deref().map(FileWatch::new);
        let guards = cgroup.is_some() || !config.kernel.xdp.is_empty() || config.is_for_job;
        let mut listeners = Listeners::open(&config.admin, guards)?;
        let per_pod = config.kernel.cgroup == Some(CgroupChoice::Pods);
        let cgroup_id = cgroup.as_deref().map(cgroup::id_of).transpose()?;
        let (interfaces, notes_programs) = (config.kernel.xdp.clone(), config.is_for_job);
        let placement = Placement { cgroup, per_pod, interfaces, notes_programs };
        let (hooks, maps, own_sockets) = match bpf::start(&placement)? {
            Some(Loaded { hooks, maps, buffers, own_sockets }) => {
                (Some(hooks), Some((maps, buffers)), Some(Arc::new(own_sockets)))
            }
            None => (None, None, None),
        };
        let attachment = Attachment {
            cgroup: placement.cgroup.as_ref().map(|path| path.display().to_string()),
            per_pod,
            interfaces: hooks.as_ref().map(|hooks| hooks.interfaces.clone()).unwrap_or_default(),
        };
        let catalog = Arc::new(Catalog::first(config, Dialer(own_sockets)));
        let (state_file, holds) = StateFile::open(catalog.config.admin.state_file.clone());
        let (notify, kube_events) = mpsc::channel(kubernetes::MAX_PENDING);
        let (socket_tasks, tasks) = mpsc::channel(connections::MAX_TASKS);
        let outputs = control::Outputs { holds, kube_events: notify, socket_tasks };
        let (events, published) = control::start(catalog.clone(), attachment, maps, outputs)?;
        let saver = state_file.follow(events.clone()).await?;
        events.send(Event::Trouble(Part::AdminPort, listeners.trouble.take())).await;

        let (config, ready) =
            (watch::Sender::new(catalog.config.clone()), watch::Sender::new(false));
        let (reload, reloads) = mpsc::channel(1);
        let host = || uname().map(|it| it.nodename().to_string_lossy().into()).unwrap_or_default();
        let webhook = Webhook {
            agent: source.environment.get("NODE_NAME").map_or_else(host, String::from),
            config: config.subscribe(),
            dialer: catalog.dialer.clone(),
            events: events.clone(),
        };
        let _last_post = webhook.start(published.clone())?;
        let shared = Shared {
            events: events.clone(),
            published,
            config: config.subscribe(),
            ready: ready.subscribe(),
            reload,
            saver: saver.clone(),
        };
        let _socket = listeners.serve(shared)?;
        if let Some(root) = placement.cgroup.clone().filter(|_| per_pod) {
            kubernetes::start(
                root,
                &source.environment,
                config.subscribe(),
                events.clone(),
                kube_events,
            )
            .await?;
        }
        if let Some(root) = placement.cgroup.clone() {
            connections::start(root, per_pod, tasks, events.clone())?;
        }
        // The standard library's count respects the cgroup's CPU limit.
        let usual_workers = || {
            std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_DEFAULT_WORKERS)
        };
        let mut polls = interval(POLL);
        polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut agent = Self {
            proxy: Proxy::new(events.clone(), workers.map_or_else(usual_workers, NonZero::get)),
            dns: Dns::new(events.clone()),
            probes: Probes::new(events.clone()),
            cgroup: placement.cgroup.zip(cgroup_id),
            failed: None,
            inspection: Inspection::default(),
            inspection_fails: false,
            source,
            catalog,
            events,
            config,
            ready,
            hooks,
            file,
            reloads,
            polls,
            _socket,
            _last_save: saver.map(SaveOnDrop),
            _last_post,
        };
        let bound = agent.proxy.bind(&agent.catalog.config)?;
        agent.follow(bound);
        agent.inspect_packets().await;
        agent.check_loopback().await;
        _ = timeout(FIRST_LOOKUPS, agent.first_lookups()).await;
        agent.events.flush().await;
        bpf::sys::release_free_memory();
        agent.ready.send_replace(true);
        Ok(agent)
    }

    /// Brings every part in step with the catalog.
    fn follow(&mut self, bound: Bound) {
        self.config.send_replace(self.catalog.config.clone());
        let config = &self.catalog.config;
        self.inspection =
            Inspection { names: config.kernel.names, hellos: config.watches_silence() };
        self.proxy.serve(&self.catalog, bound);
        self.dns.follow(&self.catalog);
        self.probes.follow(&self.catalog);
    }

    async fn first_lookups(&self) {
        for (_, name) in self.catalog.names() {
            name.answer().await;
        }
    }

    /// Unlike [`Agent::attend`], this may be cancelled.
    pub async fn next_chore(&mut self) -> Chore {
        tokio::select! {
            Some(request) = self.reloads.recv() => Chore::Reload(Some(request)),
            _ = self.polls.tick() => Chore::Poll,
        }
    }

    pub async fn attend(&mut self, chore: Chore) {
        if let Chore::Reload(request) = chore {
            let result = self.reload(true).await;
            _ = request.map(|request| request.send(result));
            return;
        }
        self.reattach().await;
        self.inspect_packets().await;
        self.check_loopback().await;
        let edited = self.file.as_mut().is_some_and(FileWatch::has_settled_anew);
        let settled = self.file.as_ref().is_none_or(FileWatch::is_as_read);
        if edited || (settled && self.failed.as_ref().is_some_and(|it| it.1 <= Instant::now())) {
            _ = self.reload(edited).await;
        }
    }

    /// A failure that is not `asked` for is recorded only if it differs from the last.
    async fn reload(&mut self, asked: bool) -> Result<Done, String> {
        if let Some(file) = &mut self.file {
            file.mark_read();
        }
        let started = Instant::now();
        let result = self.try_reload().await.map_err(|error| format!("{error:#}"));
        // However large the file, trying again takes a small share of the time.
        let again = Instant::now() + started.elapsed() * 50 + POLL;
        let failed = result.as_ref().err().map(|error| (error.clone(), again));
        let before = std::mem::replace(&mut self.failed, failed).map(|(error, _)| error);
        if asked || before.as_ref() != result.as_ref().err() {
            self.events.send(Event::Reloaded(result.clone())).await;
        }
        bpf::sys::release_free_memory();
        result
    }

    /// All that can fail comes before the first change.
    async fn try_reload(&mut self) -> Result<Done> {
        let (mut config, running) = (self.source.load()?, &self.catalog.config);
        let Some(path) = self.source.path.clone() else {
            return Ok(Done {
                message: "there is no config file to reload".into(),
                notes: Vec::new(),
            });
        };
        ensure!(
            running.is_blank || !config.is_blank,
            "{}: the file sets nothing at all, as after a full disk or a bad template; \
             to guard nothing, write `enabled = false` under [circuit_breaker]",
            path.display()
        );
        let mut notes = std::mem::take(&mut config.warnings);
        notes.extend(keep_what_needs_a_restart(&mut config, running));
        let bound = self.proxy.bind(&config)?;
        self.catalog = Arc::new(self.catalog.next(config));
        // A new upstream's port must not serve before its route is published.
        self.events.send(Event::Configured(self.catalog.clone())).await;
        self.events.flush().await;
        self.follow(bound);
        self.inspect_packets().await;
        Ok(Done { message: format!("reloaded {}", path.display()), notes })
    }

    /// systemd removes a unit's cgroup and makes it anew on a restart, and the hooks go with it.
    async fn reattach(&mut self) {
        let (Some(hooks), Some((path, attached))) = (&mut self.hooks, &mut self.cgroup) else {
            return;
        };
        if let Some(trouble) = bpf::other_programs::exclusive_hook(path) {
            hooks.detach();
            return self.events.send(Event::Trouble(Part::Cgroup, Some(trouble))).await;
        }
        let result = match cgroup::id_of(path) {
            Ok(id) if id == *attached && hooks.is_attached() => return,
            Ok(id) => hooks.attach(path).map(|()| id),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(error.into()),
            Err(_) => return,
        };
        if let Ok(id) = result {
            *attached = id;
            tracing::info!("attached again to {}", path.display());
            self.events.send(Event::Reattached(id)).await;
        }
        let trouble = result.err().map(|error| {
            format!(
                "the cgroup {} was removed, and nothing in it is guarded: {error:#}",
                path.display()
            )
        });
        self.events.send(Event::Trouble(Part::Cgroup, trouble)).await;
    }

    async fn inspect_packets(&mut self) {
        let (Some(hooks), Some((path, _))) = (&mut self.hooks, &self.cgroup) else { return };
        let error = hooks.inspect(path, self.inspection).err().filter(|_| path.exists());
        if !std::mem::replace(&mut self.inspection_fails, error.is_some())
            && let Some(error) = error
        {
            self.events.warn(None, format!("names and TLS cannot be seen: {error:#}")).await;
        }
    }

    async fn check_loopback(&mut self) {
        let loopbacks = self.hooks.as_mut().and_then(|hooks| hooks.loopbacks.as_mut());
        if let Some(loopbacks) = loopbacks.filter(|it| it.is_due()) {
            let trouble = loopbacks
                .check(async |at, limit| self.catalog.dialer.half_connect(at, limit).await);
            self.events.send(Event::Trouble(Part::Loopback, trouble.await)).await;
        }
    }

    pub async fn snapshot(&self) -> Box<Snapshot> {
        self.events.snapshot().await
    }

    /// Returns once the control loop has answered.
    pub async fn ping(&self) {
        self.events.flush().await;
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn proxy_saw_connection(&self) -> bool {
        self.proxy.saw_connection()
    }

    /// Stops refusing at once, takes new requests for `delay` more, and then lets them all finish.
    pub async fn drain(&mut self, delay: Duration) {
        self.ready.send_replace(false);
        self.hooks = None;
        self.reloads.close();
        let stopping =
            "the agent is stopping, so no connection is refused, steered or cut any more";
        self.events.send(Event::Trouble(Part::Stopping, Some(stopping.into()))).await;
        if self.proxy.has_ports() && !delay.is_zero() {
            self.proxy.begin_leaving();
            sleep(delay).await;
        }
        if timeout(self.catalog.config.limits.drain_timeout, self.proxy.drain()).await.is_err() {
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
        keep("admin.state_file", &mut new.admin.state_file, &running.admin.state_file),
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
