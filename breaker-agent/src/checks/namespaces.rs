//! Finds the network namespace that a scope's callers dial from.
//!
//! No namespace is kept open, since that would keep it and its devices from being removed.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use breaker_core::{PodId, Scope};

use crate::{
    bpf::{cgroup, sys},
    net::inside,
    sources::connections::{Namespace, Survey},
};

/// A search walks every cgroup and process, so one that found nothing is not repeated sooner.
const SEARCH_GAP: Duration = Duration::from_secs(2);

pub struct Namespaces {
    root: PathBuf,
    /// Each pod's cgroup.
    pods: HashMap<PodId, PathBuf>,
    by_cookie: HashMap<u64, Namespace>,
    searched: Option<Instant>,
}

impl Namespaces {
    /// Those of the processes under the cgroup `root`.
    pub fn under(root: PathBuf) -> Self {
        Self { root, pods: HashMap::new(), by_cookie: HashMap::new(), searched: None }
    }

    /// `None` for the agent's own.
    pub fn open(&mut self, scope: Scope) -> io::Result<Option<File>> {
        match scope {
            Scope::Shared => Ok(None),
            Scope::Pod(pod) => cgroup::namespace_of(self.cgroup_of(pod)?).map(Some),
            Scope::Namespace(cookie) => {
                self.with_cookie(cookie).map(Some).ok_or(ErrorKind::NotFound.into())
            }
        }
    }

    /// The directory of a pod's cgroup.
    pub fn cgroup_of(&mut self, pod: PodId) -> io::Result<&Path> {
        if !self.pods.contains_key(&pod) {
            self.pods.retain(|_, directory| directory.exists());
            let found = cgroup::find_by_id(&self.root, &HashSet::from([pod.0])).remove(&pod.0);
            self.pods.insert(pod, found.ok_or(ErrorKind::NotFound)?);
        }
        Ok(&self.pods[&pod])
    }

    fn with_cookie(&mut self, cookie: u64) -> Option<File> {
        let known = self.by_cookie.get(&cookie).and_then(Namespace::open);
        if known.is_some() || self.searched.is_some_and(|at| at.elapsed() < SEARCH_GAP) {
            return known;
        }
        let cookie_of = |namespace: Namespace| {
            Some((inside(Some(&namespace.open()?), sys::netns_cookie).ok()?.ok()?, namespace))
        };
        self.by_cookie = Survey::of(&self.root, false).namespaces().filter_map(cookie_of).collect();
        self.searched = Some(Instant::now());
        self.by_cookie.get(&cookie)?.open()
    }
}
