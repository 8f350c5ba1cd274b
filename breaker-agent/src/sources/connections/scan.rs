//! One look at the guarded connections that have nothing left to send or read.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    rc::Rc,
    time::{Duration, Instant},
};

use breaker_common::Process;
use breaker_core::{Connection, Scope, Time, Watch};

use super::{
    diag::{Diag, Settled},
    owner,
    survey::Survey,
};
use crate::{
    clock,
    event::{Event, Events},
};

/// How often cgroups and namespaces are looked for.
const SURVEY_EVERY: Duration = Duration::from_secs(2);

pub struct Found {
    pub socket: Settled,
    pub scope: Scope,
    pub watch: Watch,
    /// Whether the address's clients speak TLS.
    pub tls: bool,
    pub cgroup: PathBuf,
    pub diag: Rc<Diag>,
    /// When it was found. The socket's ages count back from here.
    pub at: Time,
}

impl Found {
    pub fn time_of(&self, age: Duration) -> Time {
        Time(self.at.0.saturating_sub(age.as_nanos() as u64))
    }

    /// Says that it has been cut.
    pub fn freed(&self) -> Event {
        let Settled { peer, user, cgroup, .. } = self.socket;
        let process = Process { user: user.into(), cgroup, ..Process::default() };
        Event::Freed { address: peer, scope: self.scope, process }
    }

    pub fn waiting_since(&self, since: Time) -> Connection {
        Connection { id: self.socket.cookie, address: self.socket.peer, scope: self.scope, since }
    }
}

pub struct Scanner {
    root: PathBuf,
    per_pod: bool,
    survey: Option<(Instant, Survey)>,
}

impl Scanner {
    pub fn new(root: &Path, per_pod: bool) -> Self {
        Self { root: root.into(), per_pod, survey: None }
    }

    /// Those whose addresses the model watches.
    pub async fn scan(&mut self, events: &Events) -> Vec<Found> {
        self.survey.take_if(|(made, _)| made.elapsed() >= SURVEY_EVERY);
        let make = || (Instant::now(), Survey::of(&self.root, self.per_pod));
        let (_, survey) = &*self.survey.get_or_insert_with(make);
        let mut candidates = Vec::new();
        for namespace in [None].into_iter().chain(survey.open_namespaces().map(Some)) {
            let is_own = namespace.is_none();
            let Ok(diag) = Diag::open(namespace).map(Rc::new) else { continue };
            let (sockets, at) = (diag.settled().unwrap_or_default(), clock::now());
            for socket in sockets.into_iter().filter(|it| is_own || !it.peer.ip().is_loopback()) {
                let Some((cgroup, pod)) = survey.cgroups.get(&socket.cgroup) else { continue };
                let scope = match (self.per_pod, is_own) {
                    (true, _) => pod.map(Scope::Pod),
                    (false, true) => Some(Scope::Shared),
                    (false, false) => diag.namespace_cookie().ok().map(Scope::Namespace),
                };
                candidates.extend(scope.map(|scope| (socket, scope, cgroup, diag.clone(), at)));
            }
        }
        if candidates.is_empty() {
            return Vec::new();
        }
        // The agent may run inside the guarded cgroup.
        let own: HashSet<_> = owner::sockets("self").into_iter().map(|(inode, _)| inode).collect();
        candidates.retain(|(socket, ..)| !own.contains(&socket.inode));
        let addresses: HashSet<_> = candidates.iter().map(|it| (it.0.peer, it.1)).collect();
        let watches = events.watches(addresses.into_iter().collect()).await;
        let watched = candidates.into_iter().filter_map(|(socket, scope, cgroup, diag, at)| {
            let &(watch, tls) = watches.get(&(socket.peer, scope))?;
            Some(Found { socket, scope, watch, tls, cgroup: cgroup.clone(), diag, at })
        });
        watched.collect()
    }
}
