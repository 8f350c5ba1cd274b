//! Dials a Service's backends from inside a pod's network namespace, so that the dials meet the
//! same NetworkPolicy as the pod's own connects.
//!
//! This has a thread to itself, which starts with the first round. The thread enters a namespace only
//! to make the sockets, and leaves it before it waits.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    fs::File,
    io,
    net::SocketAddr,
    path::PathBuf,
    rc::Rc,
    time::Duration,
};

use breaker_core::{PodId, Round};
use nix::sched::{CloneFlags, setns};
use tokio::{
    sync::mpsc,
    task::spawn_local,
    time::{Instant, sleep_until},
};

use super::rechecks::ending_of;
use crate::{
    bpf::cgroup,
    event::{Event, Events},
    net::Dialer,
    task,
};

/// It ends before the kernel would send the SYN again, and is ample inside a cluster.
const LIFETIME: Duration = Duration::from_millis(800);
/// The sockets that are made in one visit to a namespace.
const BATCH: usize = 32;
/// Each dial takes this share of the time, which makes at most 1,000 a second.
const SHARE: Duration = Duration::from_millis(1);

type Request = (SocketAddr, PodId, Vec<SocketAddr>);

pub struct BackendDials {
    /// The cgroup that the pods are under.
    root: PathBuf,
    dialer: Dialer,
    events: Events,
    /// The model asks for one round at a time of each pod and Service, and that bounds the queue.
    requests: Option<mpsc::UnboundedSender<Request>>,
}

impl BackendDials {
    pub fn new(root: PathBuf, dialer: Dialer, events: Events) -> Self {
        Self { root, dialer, events, requests: None }
    }

    /// It is answered with [`Event::Dialled`]. A round that could not be dialled is empty.
    pub fn start(&mut self, service: SocketAddr, pod: PodId, addresses: Vec<SocketAddr>) {
        self.requests = self.requests.take().or_else(|| self.spawn().ok());
        if self.requests.as_ref().is_none_or(|it| it.send((service, pod, addresses)).is_err()) {
            self.events.try_send(Event::Dialled { service, pod, round: Vec::new() });
        }
    }

    fn spawn(&self) -> io::Result<mpsc::UnboundedSender<Request>> {
        let (sender, mut requests) = mpsc::unbounded_channel();
        let (root, dialer, events) = (self.root.clone(), self.dialer.clone(), self.events.clone());
        task::spawn_thread("backends", move || {
            let (home, free_from) =
                (File::open("/proc/thread-self/ns/net")?, Cell::new(Instant::now()));
            let rounds =
                Rc::new(Rounds { root, dialer, events, home, free_from, pods: RefCell::default() });
            Ok(async move {
                while let Some(request) = requests.recv().await {
                    spawn_local(rounds.clone().answer(request));
                }
            })
        })?;
        Ok(sender)
    }
}

struct Rounds {
    root: PathBuf,
    dialer: Dialer,
    events: Events,
    home: File,
    free_from: Cell<Instant>,
    /// Each pod's cgroup, and whether a failure to enter the pod has been reported.
    pods: RefCell<HashMap<PodId, (PathBuf, bool)>>,
}

impl Rounds {
    async fn answer(self: Rc<Self>, (service, pod, addresses): Request) {
        let round = self.dial(pod, &addresses).await;
        let warned = |it: &mut (PathBuf, bool)| std::mem::replace(&mut it.1, round.is_err());
        let is_news = self.pods.borrow_mut().get_mut(&pod).map(warned) == Some(false);
        if let (Err(error), true) = (&round, is_news) {
            let message = format!(
                "cannot dial its backends from inside a pod, which is left to kube-proxy: {error}"
            );
            self.events.warn(Some(service.to_string()), message).await;
        }
        self.events.send(Event::Dialled { service, pod, round: round.unwrap_or_default() }).await;
    }

    async fn dial(&self, pod: PodId, addresses: &[SocketAddr]) -> io::Result<Round> {
        let namespace = cgroup::namespace_of(&self.cgroup_of(pod).ok_or(io::ErrorKind::NotFound)?)?;
        let mut dials = Vec::new();
        for batch in addresses.chunks(BATCH) {
            let turn = self.free_from.get().max(Instant::now());
            self.free_from.set(turn + SHARE * batch.len() as u32);
            sleep_until(turn).await;
            setns(&namespace, CloneFlags::CLONE_NEWNET)?;
            for &at in batch {
                dials
                    .push((at, spawn_local(ending_of(self.dialer.half_connect(at), at, LIFETIME))));
            }
            setns(&self.home, CloneFlags::CLONE_NEWNET)?;
        }
        let mut round = Vec::new();
        for (address, dial) in dials {
            round.push((address, dial.await?));
        }
        Ok(round)
    }

    fn cgroup_of(&self, pod: PodId) -> Option<PathBuf> {
        let mut pods = self.pods.borrow_mut();
        if !pods.contains_key(&pod) {
            pods.retain(|_, (directory, _)| directory.exists());
            let found = cgroup::find_by_id(&self.root, &HashSet::from([pod.0])).remove(&pod.0)?;
            pods.insert(pod, (found, false));
        }
        Some(pods[&pod].0.clone())
    }
}
