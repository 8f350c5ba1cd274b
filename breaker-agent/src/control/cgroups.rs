//! The names of the cgroups that callers ran in. The hooks give only an id, and a job's cgroup goes
//! with the job, so the name is looked up as soon as the job is first refused.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    mem::take,
    path::PathBuf,
    sync::Arc,
};

use tokio::task::{spawn_blocking, spawn_local};

use crate::{
    bpf::cgroup,
    event::{Event, Events},
};

/// Twice as many as there can be callers.
const KEPT: usize = 2 * breaker_common::MAX_CALLERS;

pub struct CgroupNames {
    /// The guarded cgroup. `None` on a node, where a caller is named by its pod.
    root: Option<PathBuf>,
    events: Events,
    pub names: Arc<HashMap<u64, Option<String>>>,
    oldest_first: VecDeque<u64>,
    wanted: HashSet<u64>,
    is_searching: bool,
}

impl CgroupNames {
    pub fn new(root: Option<PathBuf>, events: Events) -> Self {
        let (names, oldest_first, wanted, is_searching) = Default::default();
        Self { root, events, names, oldest_first, wanted, is_searching }
    }

    pub fn want(&mut self, id: u64) {
        if self.root.is_some()
            && id != 0
            && !self.names.contains_key(&id)
            && self.wanted.len() < KEPT
        {
            self.wanted.insert(id);
            self.search();
        }
    }

    pub fn on_found(&mut self, found: Vec<(u64, Option<String>)>) {
        let names = Arc::make_mut(&mut self.names);
        for (id, name) in found {
            self.wanted.remove(&id);
            names.insert(id, name);
            self.oldest_first.push_back(id);
        }
        for id in self.oldest_first.drain(..self.oldest_first.len().saturating_sub(KEPT)) {
            names.remove(&id);
        }
        self.is_searching = false;
        self.search();
    }

    /// One search runs at a time, on another thread, since it walks the whole tree.
    fn search(&mut self) {
        let Some(root) =
            self.root.clone().filter(|_| !self.is_searching && !self.wanted.is_empty())
        else {
            return;
        };
        self.is_searching = true;
        let (ids, events) = (take(&mut self.wanted), self.events.clone());
        let search = spawn_blocking(move || {
            let found = cgroup::find_by_id(&root, &ids);
            let name = |id| (id, found.get(&id).map(|it| cgroup::name_of(it, &root)));
            ids.into_iter().map(name).collect()
        });
        spawn_local(async move {
            events.send(Event::CgroupsFound(search.await.unwrap_or_default())).await;
        });
    }
}
