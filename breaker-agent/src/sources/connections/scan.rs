//! Lists the connections that the guarded programs have dialled, in every namespace that the agent
//! can see, and remembers where each one is until the next list.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use breaker_core::{Connection, Scan, Scope};
use rustc_hash::FxHashMap;

use super::{
    diag::{Diag, Handle},
    owner,
    survey::{Namespace, Survey},
};
use crate::clock;

/// How often cgroups and namespaces are looked for.
const SURVEY_EVERY: Duration = Duration::from_secs(2);

/// Where to find a connection again.
pub struct Known {
    pub connection: Connection,
    pub handle: Handle,
    /// `None` for the agent's own.
    pub namespace: Option<Namespace>,
}

pub struct Scanner {
    root: PathBuf,
    per_pod: bool,
    survey: Survey,
    surveyed: Option<Instant>,
    /// By cookie.
    known: FxHashMap<u64, Known>,
}

impl Scanner {
    /// For the cgroup `root`, whose pods are each a scope of their own if `per_pod`.
    pub fn new(root: PathBuf, per_pod: bool) -> Self {
        Self {
            root,
            per_pod,
            survey: Survey::default(),
            surveyed: None,
            known: FxHashMap::default(),
        }
    }

    /// A connection that was in the last full scan.
    pub fn known(&self, id: u64) -> Option<&Known> {
        self.known.get(&id)
    }

    /// The directory of the cgroup in which a connection was made.
    pub fn cgroup_of(&self, known: &Known) -> Option<&Path> {
        self.survey.cgroups.get(&known.handle.cgroup).map(|(directory, _)| directory.as_path())
    }

    /// Every guarded connection.
    pub fn scan_all(&mut self) -> Scan {
        if self.surveyed.is_none_or(|at| at.elapsed() >= SURVEY_EVERY) {
            (self.survey, self.surveyed) =
                (Survey::of(&self.root, self.per_pod), Some(Instant::now()));
        }
        let (before, mut sockets) = (std::mem::take(&mut self.known), Vec::new());
        // The agent may run inside the guarded cgroup.
        let mut own: Option<HashSet<u32>> = None;
        for namespace in [None].into_iter().chain(self.survey.namespaces().map(Some)) {
            let Ok(diag) = Diag::open(namespace) else { continue };
            let unless_pod = match namespace {
                None => Some(Scope::Shared),
                Some(_) => diag.namespace_cookie().ok().map(Scope::Namespace),
            };
            _ = diag.list(|entry| {
                let (handle, id) = (entry.handle, entry.handle.cookie());
                let &(_, pod) = self.survey.cgroups.get(&handle.cgroup)?;
                let scope = if self.per_pod { pod.map(Scope::Pod) } else { unless_pod }?;
                let is_agents = Some(handle.cgroup) == self.survey.agents_cgroup
                    && own.get_or_insert_with(owner::own_sockets).contains(&handle.inode);
                let is_guarded = (entry.is_client || before.contains_key(&id))
                    && (namespace.is_none() || !entry.peer.ip().is_loopback());
                let connection = Connection { id, address: entry.peer, scope };
                (is_guarded && !is_agents).then(|| {
                    sockets.push(entry.state(connection));
                    self.known.insert(id, Known { connection, handle, namespace });
                })
            });
        }
        Scan { sockets, is_complete: true, at: clock::now() }
    }

    /// Only these connections, as far as they are still open.
    pub fn scan_some(&self, ids: impl Iterator<Item = u64>) -> Scan {
        let mut diags = HashMap::new();
        let sockets = ids.filter_map(|id| {
            let Known { connection, handle, namespace } = self.known(id)?;
            let diag = diags.entry(namespace).or_insert_with(|| Diag::open(*namespace).ok());
            diag.as_ref()?.look_up(handle, *connection)
        });
        Scan { sockets: sockets.collect(), is_complete: false, at: clock::now() }
    }
}
