//! Remembers which endpoint gave each `Location`, so that the follow-up goes to the same one. A
//! registry's upload session, for one, exists only on the server that began it.
//!
//! Writing the endpoint into the URL would need no memory, but clients keep such URLs in lockfiles.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use breaker_core::{EndpointId, Time};

use crate::clock;

/// A redirect is followed at once. Its target may be a busy path, which must not stay on one endpoint.
const AFTER_REDIRECT: Duration = Duration::from_secs(5);
const AFTER_CREATION: Duration = Duration::from_secs(600);
/// For each upstream. Past this, those that would end soonest are forgotten.
const MAX_PATHS: usize = 4_096;
const MAX_PATH_BYTES: usize = 1_024;

/// An endpoint, and the address of it that answered.
pub type Origin = (EndpointId, SocketAddr);

#[derive(Default)]
pub struct Affinity {
    /// While there is no path, a request takes no lock.
    in_use: AtomicBool,
    paths: Mutex<Paths>,
}

#[derive(Default)]
struct Paths {
    /// Each with the time at which it ends.
    paths: HashMap<String, (Origin, Time)>,
    last_ends: Time,
}

impl Affinity {
    pub fn remember(&self, path: &str, origin: Origin, is_redirect: bool) {
        if path.len() > MAX_PATH_BYTES {
            return;
        }
        let until = clock::now() + if is_redirect { AFTER_REDIRECT } else { AFTER_CREATION };
        let Paths { paths, last_ends } =
            &mut *self.paths.lock().unwrap_or_else(PoisonError::into_inner);
        if paths.len() >= MAX_PATHS {
            let mut ends: Vec<_> = paths.values().map(|&(_, until)| until).collect();
            let (_, &mut middle, _) = ends.select_nth_unstable(MAX_PATHS / 2);
            paths.retain(|_, (_, until)| *until > middle);
        }
        paths.insert(path.into(), (origin, until));
        *last_ends = until.max(*last_ends);
        self.in_use.store(true, Relaxed);
    }

    pub fn origin_of(&self, path: &str) -> Option<Origin> {
        if !self.in_use.load(Relaxed) {
            return None;
        }
        let now = clock::now();
        let Paths { paths, last_ends } =
            &mut *self.paths.lock().unwrap_or_else(PoisonError::into_inner);
        if *last_ends <= now {
            *paths = HashMap::new();
            self.in_use.store(false, Relaxed);
        }
        paths.get(path).filter(|(_, until)| now < *until).map(|&(origin, _)| origin)
    }
}
